"""Tables and pages on many runs. Nothing here imports torch. Start with `records.py`."""
