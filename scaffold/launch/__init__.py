"""From a command line to processes: one run or a sweep, in this process or in several.

Start with `main.py`. `compose.py` makes the config, with `hydra_adapter.py` and `stored_base.py`; nothing outside
this folder uses Hydra's composition.
`job_launcher.py` hands a job to its processes, which `supervisor.py` watches. `sweep.py`
runs many jobs, after `preflight.py` has checked them, and `naming.py` names their folders.
"""

from scaffold.imports import collector_paused

with collector_paused():
    from scaffold.launch.main import Result, launch
    from scaffold.runs.run import Run

__all__ = ["Result", "Run", "launch"]
