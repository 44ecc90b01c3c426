"""`scaffold train`: what `python train.py` does, also where the package is installed rather than cloned."""

import runpy
import sys

from scaffold.env import project_folder


def main(arguments: list[str]) -> int:
    sys.argv[1:] = arguments
    runpy.run_path(str(project_folder() / "train.py"), run_name="__main__")
    return 0
