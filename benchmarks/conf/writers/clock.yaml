clock:
  _target_: benchmarks.ours.Clock
