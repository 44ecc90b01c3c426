"""Yours: the networks. Each file has its YAML in conf/model, and any can be deleted."""
