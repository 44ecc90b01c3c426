"""`scaffold train` does what `python train.py` does, also if the package is installed rather than cloned."""

import runpy
import sys

from scaffold.env import project_folder


def main(arguments: list[str]) -> int:
    """Run the project's train.py in this process, with these arguments."""
    sys.argv[1:] = arguments
    script = project_folder() / "train.py"
    runpy.run_path(str(script), run_name="__main__")
    return 0
