"""Read, rank and plot many runs. Nothing here imports torch. Start with `records.py`."""
