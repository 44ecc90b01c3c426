"""Writing and reading checkpoints. Nothing here knows of tasks or configs. Start with `checkpointer.py`."""
