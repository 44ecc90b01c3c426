"""train.py, which is still importing when its parent dies."""

import os
import pathlib
import runpy
import time

import scaffold  # noqa: F401  # It notes the parent.

parent = os.getppid()
pathlib.Path("importing_" + os.environ["RANK"]).touch()
while os.getppid() == parent:
    time.sleep(0.01)
runpy.run_module("train", run_name="__main__")
