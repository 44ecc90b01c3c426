"""Where a run goes: its config, folder, checkpoints and records."""
