"""From a command line to jobs: one run or a sweep, in this process or in several."""

from scaffold.launch.main import launch
from scaffold.runs.run import Run

__all__ = ["Run", "launch"]
