# @package _global_
# Train on one batch repeatedly. If the loss does not fall to about 0, the model or the task has a bug.
steps: 200
diagnose: {overfit: true}
