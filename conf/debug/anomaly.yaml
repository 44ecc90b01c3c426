# @package _global_
# Stop at the operation that first gives a NaN in backward, with the traceback of its forward. Slow.
diagnose: {anomaly: true}
