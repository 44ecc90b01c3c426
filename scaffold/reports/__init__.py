"""Looking at runs. Nothing here imports torch, or executes anything from a run folder."""
