"""Checkpoints: how one is written and read. Nothing here knows of tasks or configs.

Start with `checkpointer.py`. `format.py` is the files of one checkpoint, `encoding.py` stores the values that a safe
`torch.load` would refuse, and `pretrained.py` loads a model's weights alone.
"""
