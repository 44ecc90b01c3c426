"""From a dataset to micro-batches on the device.

Start with `batches.py`, which says which samples each training step gets. It asks an order "which sample stands
at position p": a shuffle or a sampler in `order.py`, or a `mixture.py`. `reader.py` reads those samples, in this
process or in the workers of `loader.py`. `eval_batches.py` goes through a split once. A stream has no positions,
so it has `streams.py` and `stream_reader.py` instead. `generators.py` seeds the generators that an object holds.
"""
