# @package _global_
# Profile 10 steps, after 5 to warm up.
steps: 20
every: {log: null, eval: null, save: null}
diagnose: {profile: true, eval_batches: 1}
