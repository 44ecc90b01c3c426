"""Yours: the data. Each file has its YAML in conf/data, and any can be deleted."""
