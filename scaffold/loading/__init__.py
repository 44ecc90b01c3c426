"""From a dataset to micro-batches on the device.

Start with `batches.py`, which says which samples each training step gets. `shuffle.py` is their order,
`eval_batches.py` goes through a split once, `loader.py` reads, and `streams.py` handles IterableDatasets.
`generators.py` finds and seeds the random generators that an object holds.
"""
