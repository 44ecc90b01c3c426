wandb:                # needs the wandb extra; any key that you add is passed to wandb.init
  _target_: scaffold.writers.wandb.WandbWriter
  save_dir: .         # relative to the run folder
  project: scaffold   # the W&B project that lists the run
  mode: null          # online or offline; null: use WANDB_MODE
