# @package _global_
# A sweep's jobs side by side on this machine, on one GPU each where there are several. Needs the joblib extra.
defaults:
  - override /hydra/launcher: joblib

hydra:
  launcher:
    n_jobs: 2   # at a time; on CPUs, also set threads= to each one's share of the cores
    batch_size: 1   # jobs handed to a worker at once
