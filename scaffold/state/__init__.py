"""Finds, compares, saves and restores the Python objects that a task holds.

`objects.py` and `walk.py` define what an object holds. `changes.py` explains how a checkpoint stores objects: a save
goes through `snapshot.py`, `recording.py` and `packing.py`, and a resume through `unpacking.py` and `restoring.py`.
"""
