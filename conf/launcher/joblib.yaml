# @package _global_
# Run a sweep's jobs in parallel on this machine, on one GPU each if there are several. Needs the joblib extra.
defaults:
  - override /hydra/launcher: joblib

hydra:
  launcher:
    n_jobs: 2   # jobs that run at once; on CPUs, also set threads= to each job's share of the cores
    batch_size: 1   # jobs handed to a worker at once
