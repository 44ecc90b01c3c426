# @package _global_
# One batch, again and again. If the loss does not fall to about 0, something is wired wrongly.
steps: 200
diagnose: {overfit: true}
