"""Telling a Jupyter kernel from a script."""

import sys


def in_notebook() -> bool:
    """Whether this process is a notebook's kernel, or a fork of one."""
    return type(sys.stdout).__module__.startswith("ipykernel")
