# @package _global_
# A few steps through every stage: logging, evaluating, saving and testing.
steps: 4
every: {log: 1, eval: 2, save: 2}
diagnose: {eval_batches: 2}
