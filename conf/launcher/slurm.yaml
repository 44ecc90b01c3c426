# @package _global_
# A Slurm job for each of a sweep's jobs. Needs the submitit extra.
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  launcher:
    partition: null       # null: the cluster's default
    timeout_min: 60       # the time limit of each attempt
    signal_delay_s: 120   # how long before the limit a job saves and is requeued
    max_num_timeout: 20   # how often that may happen
    tasks_per_node: 1     # ranks on each node
    # One for each rank, unless device=cpu or the partition has none.
    gpus_per_node: ${gpus_to_ask_for:${device},${.partition},${.tasks_per_node},${distributed.nproc}}
