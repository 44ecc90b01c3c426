"""Yours: what a step means. Each file has its YAML in conf/task, and any can be deleted."""
