"""Checkpoints: when one is due, how it is written and checked, and which are kept.

Start with `manager.py`. `async_writer.py` copies the state and writes it in the background, `storage.py` and
`manifest.py` are the files of one checkpoint, `directory.py` is the folder of all of them, and `weights.py`
loads a model's weights alone.
"""
