"""train.py, as if wandb were not installed."""

import runpy
import sys

sys.modules["wandb"] = None
runpy.run_module("train", run_name="__main__")
