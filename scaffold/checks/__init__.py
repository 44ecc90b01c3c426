"""Checks that a run gives the result that its author expects. Start with `base.py`."""
