tensorboard:
  _target_: scaffold.writers.TensorboardWriter
  save_dir: tensorboard   # relative to the run folder
