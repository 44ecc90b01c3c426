"""One run, from its config to its outcome. Start with `run.py`, which is what `train.py` calls, and `loop.py`."""
