"""Finds, compares, saves and restores the Python objects that a task holds. Start with `walk.py`."""
