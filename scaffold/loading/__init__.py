"""From a dataset to micro-batches on the device.

Start with `batches.py`. It asks `plan.py` for a step's positions, and `orders.py` for the samples that stand there.
`reading.py` reads those, in this process or in workers. A stream has no positions, so it has `streams.py` and
`train_stream.py` instead. `generators.py` seeds the generators that an object holds.
"""
