"""What a config may hold, and whether two configs are the same run. Composing one is `launch/`'s job.

Start with `schema.py`, which lists every key of the library; `types.py` has the types that it uses.
`check.py` and `targets.py` find mistakes, `changes.py` compares, `lengths.py` turns epochs into steps,
and `dotted.py` reads nested keys.
"""
