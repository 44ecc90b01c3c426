"""Writes and reads checkpoints. Nothing here depends on tasks or configs. Start with `checkpointer.py`."""
