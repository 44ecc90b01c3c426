# @package _global_
# Optuna picks the jobs, from ranges such as 'optimizer.lr=tag(log,interval(1e-4,1e-2))'. Needs the optuna extra.
defaults:
  - override /hydra/sweeper: optuna

hydra:
  sweeper:
    direction: ${monitor.mode}imize
    n_trials: 20            # jobs in all
    n_jobs: 1               # jobs picked at a time
    max_failure_rate: 1.0   # a failed job does not end the search
    sampler:
      seed: 0               # so a repeated search picks the same jobs, and finds them finished
