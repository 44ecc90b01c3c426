wandb:                # needs the wandb extra; other keys go to wandb.init too
  _target_: scaffold.writers.wandb.WandbWriter
  save_dir: .         # relative to the run folder
  project: scaffold   # where the run is listed
  mode: null          # online or offline; null leaves it to WANDB_MODE
