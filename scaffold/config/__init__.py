"""What a config may hold, and whether two configs are the same run. Composing one is `launch/`'s job.

Start with `schema.py`, which lists every key of the library; `types.py` has the types that it uses.
`check.py`, `targets.py` and `expansion.py` find mistakes, and `changes.py` compares. `lengths.py` turns epochs into
steps, `hydra_values.py` pins the values that belong to one launch, and `dotted.py` reads nested keys.
"""
