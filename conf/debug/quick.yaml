# @package _global_
# Run a few steps that exercise every phase: logging, evaluating, saving and testing.
steps: 4
every: {log: 1, eval: 2, save: 2}
diagnose: {eval_batches: 2}
