# @package _global_
# Submit each of a sweep's jobs to Slurm. Needs the submitit extra.
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  launcher:
    partition: null       # null: the cluster's default
    timeout_min: 60       # the time limit of each attempt
    signal_delay_s: 120   # a job saves and is requeued this many seconds before the limit
    max_num_timeout: 20   # how many times a job may be requeued
    tasks_per_node: 1     # ranks on each node
    # One GPU for each rank, or none if device=cpu or the partition has no GPUs.
    gpus_per_node: ${gpus_to_ask_for:${device},${.partition},${.tasks_per_node},${distributed.nproc}}
