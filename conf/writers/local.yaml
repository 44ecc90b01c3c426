local:
  _target_: scaffold.writers.LocalWriter
  save_dir: .   # relative to the run folder
