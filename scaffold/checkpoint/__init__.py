"""Checkpoints: how one is written and checked, and which are kept.

Start with `manager.py`. `async_writer.py` copies the state and writes it in the background, `storage.py` and
`manifest.py` are the files of one checkpoint, `directory.py` is the folder of all of them, and `soundness.py`
checks them. `frozen.py` stores frozen weights once, and `weights.py` loads a model's weights alone.
Three files widen what can be saved: `attributes.py` to a task's plain attributes,
`rank_state.py` to state that differs between ranks, and `encoding.py` to NumPy values and more containers.
"""
