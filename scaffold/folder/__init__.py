"""A run's folder on the disk. Nothing here imports torch, or runs anything that the folder holds."""
