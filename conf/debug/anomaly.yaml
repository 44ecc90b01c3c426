# @package _global_
# Stop at the first operation whose backward pass produces a NaN, and show its forward traceback. This is slow.
diagnose: {anomaly: true}
