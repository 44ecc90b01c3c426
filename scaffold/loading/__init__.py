"""Turns a dataset into micro-batches on the device. Start reading at `batches.py`."""
