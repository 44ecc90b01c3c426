"""`mirror=URL`: uploading a run folder to an object store, and fetching it back."""
