"""Reads and writes a run's folder. No module here imports torch or runs code that the folder holds."""
