"""Builds the data, the model and the task that a config describes. Start with `build.py`."""
