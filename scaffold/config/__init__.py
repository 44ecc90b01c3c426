"""What a config may hold, and whether two are the same run. Start with `schema.py`, which lists every key."""
