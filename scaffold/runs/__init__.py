"""One run: the `Run` that `train.py` talks to, building its parts, and the records in its folder.

Start with `run.py`. It delegates to `metric_logger.py`, `stopping.py`, `state.py`, `restoring.py` and `recorder.py`,
and to `checkpoint/`. `verification.py` checks each resume, with `fingerprint.py`.

`job.py` is what a process does around `train(run)`. It asks `continuation.py` whether the folder may be continued,
and `branching.py` for a parent's copy. `build.py` and `data.py` turn a config into a task and its data.

`folder.py` reads a run folder, and `stored.py` uses one without continuing it.
"""
