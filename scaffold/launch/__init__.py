"""Turn a command line into processes: one run or a sweep, in this process or in several. Start with `main.py`."""

from scaffold.base.imports import gc_paused

with gc_paused():
    from scaffold.launch.main import Result, launch
    from scaffold.runs.run import Run

__all__ = ["Result", "Run", "launch"]
