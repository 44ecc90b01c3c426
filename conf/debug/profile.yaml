# @package _global_
# Profile 10 steps, after 5 warm-up steps.
steps: 20
every: {log: null, eval: null, save: null}
diagnose: {profile: true, eval_batches: 1}
