"""Small helpers that every other folder may import: file formats, signals, secrets and object stores."""
