"""What a config may hold, and whether two configs are the same run. Composing one is `launch/`'s job.

Start with `schema.py`, which lists every key of the library. `resolve.py` turns a config as written into the values
that a run uses, `check.py` and `targets.py` find mistakes in it, and `changes.py` says what a resume may change.
"""
