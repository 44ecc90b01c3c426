# @package _global_
# Optuna chooses the jobs from ranges such as 'optimizer.lr=tag(log,interval(1e-4,1e-2))'. Needs the optuna extra.
defaults:
  - override /hydra/sweeper: optuna

hydra:
  sweeper:
    direction: ${monitor_mode:}imize
    n_trials: 20            # the total number of jobs
    n_jobs: 1               # jobs chosen at a time
    max_failure_rate: 1.0   # a failed job does not end the search
    sampler:
      seed: 0               # fixed, so that a repeated search chooses the same jobs and skips the finished ones
