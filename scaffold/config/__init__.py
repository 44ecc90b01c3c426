"""Checks, resolves and compares configs. Start with `schema.py`, which lists every key."""
