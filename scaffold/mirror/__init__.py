"""Implements `mirror=URL`, which uploads a run folder to an object store and fetches it back."""
