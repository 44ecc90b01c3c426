# Every key, with its default. Declare keys of your own here too: one that is not declared is taken for a typo.
defaults:
  - _self_
  - task: classification                    # what a step means
  - model: convnet                          # any nn.Module
  - data: digits                            # has train, val and perhaps test
  - optimizer: adamw
  - schedule: constant
  - writers: [console, tensorboard, local]
  - distributed: ddp
  - experiment: null                        # presets, which go on top of everything below
  - debug: null
  - launcher: null                          # where a sweep's jobs run: joblib or slurm
  - search: null                            # how a sweep picks its jobs: optuna; by default, a grid

name: null                  # the folder is outputs/NAME, and a repeat continues it; null: a new folder
resume: null                # a run folder to continue, with its own config
branch_from: null           # a run or checkpoint folder to continue in a new folder, with its own config
mirror: null                # a URL, such as s3://bucket/runs, under which the run folder is kept too
stop_at: null               # save and stop after this step, as if interrupted
max_minutes: null           # save and stop once this launch has taken so long
stop_on_failure: false      # in a sweep, start no more jobs once one has failed
average_over: []            # in a sweep, keys to average over as over seeds, such as [data.fold]

seed: 0                     # null or negative: one is drawn and recorded
determinism: repeatable     # fast, repeatable or exact; see docs/resuming.md

steps: null                 # the length in optimizer steps; wins over epochs. Other counts may be like 3ep or 10%
epochs: 30                  # the length in passes over the training data

batch:
  size: 60                  # samples a step, over all processes
  stages: []                # later sizes, such as [{from_step: 101, size: 512}]
  per_step: 1               # with a data.batch_sampler, in place of those: its lists a step, over all processes
  micro: null               # samples a forward pass; null: a process's whole share
  eval: null                # samples a forward pass in evaluation; null: as in training
  workers: 0                # loader processes for each split; 0 reads in the training process

every:                      # in steps; the last step does all three, and null means only then
  log: 10                   # write the means of the training metrics
  eval: 100                 # evaluate on the validation split
  save: 200                 # save a checkpoint
evaluate_first: false       # also evaluate before the first step, as steps=0 does

checkpoint:
  keep: 3                   # the newest so many, beside the best
  keep_every: null          # also save, and keep for good, every so many steps
  minutes: 30               # also save after so long without a save
  frozen: always            # once: store frozen weights once a run, and leave them out of model.pt

monitor:
  metric: val/loss          # what `best` and sweeps rank by; null for none
  mode: min                 # min or max
  patience: null            # stop after so many evaluations without improvement

clip_norm: null             # the largest gradient norm allowed
skip_steps: []              # steps whose updates are left out, such as those of a loss spike
on_nonfinite: fail          # skip: leave out an update whose loss or gradient is not finite
decay_biases_and_norms: true  # false: no weight decay on parameters of fewer than two dimensions
ema: null                   # a decay such as 0.999: evaluate and save a moving average of the weights
ema_warmup: false           # true: its decay rises to `ema` as the steps go, so it soon forgets the first weights

init_from: null             # a run folder, checkpoint or weights file to start from
init_skip: []               # keys to leave out of it, such as [head]
freeze: []                  # modules or parameters not to train, such as [blocks.0,*.bias]
freeze_until: null          # the last step for which they are frozen; null: for good
lr_factors: {}              # learning rate factors by module or parameter, such as {head: 10}

device: auto                # auto, cpu, cuda, cuda:N or mps
precision: fp32             # fp32, bf16 or fp16
tf32: false                 # on CUDA, multiply float32 matrices in TensorFloat-32, which is faster and coarser
compile: false              # torch.compile: true for fixed shapes, dynamic for varying ones
threads: null               # CPU threads for each process; null: torch's choice, or 1 under `exact`

diagnose:                   # what the debug presets switch on
  overfit: false            # train and validate on the first batch alone
  eval_batches: null        # evaluate only so many micro-batches in each process
  anomaly: false            # name the operation that first gives a NaN in backward
  profile: false            # write a trace and a table of the top operators into profile/

writers: {}                 # filled by the writers chosen above

hydra:
  run:
    dir: outputs/${name_or_time:${name}}
  sweep:
    dir: outputs/${name_or_time:${name}}
    subdir: ${job_name:}    # from the job's swept values
