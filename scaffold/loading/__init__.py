"""From a dataset to micro-batches on the device. Start with `batches.py`."""
