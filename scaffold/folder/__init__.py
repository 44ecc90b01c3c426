"""A run's folder on the disk. Nothing here imports torch, or runs anything that the folder holds.

`folder.py` knows its files, `status.py` is `status.json`, and `checkpoints.py` is the store of its checkpoints.
"""
