# The keys and their defaults; each group below adds its own. Declare your keys here too, or they count as typos.
# A key that counts steps also accepts epochs, such as 3ep, and (except `steps`) a share of the run, such as 10%.
defaults:
  - _self_
  - task: classification                    # computes the loss and the metrics of a batch
  - model: convnet                          # any nn.Module
  - data: digits                            # provides the train, val and optional test datasets
  - optimizer: adamw                        # any torch optimizer
  - schedule: constant                      # the learning rate schedule
  - writers: [console, tensorboard, local]  # where metrics are logged
  - distributed: ddp                        # how several processes share the work
  - experiment: null                        # a preset that overrides any key below
  - debug: null                             # a preset for debugging
  - launcher: null                          # where a sweep's jobs run: joblib or slurm
  - search: null                            # how a sweep chooses its jobs: optuna, or by default a grid

name: null                  # the run folder is outputs/NAME, and repeating the command resumes it; null: a new folder
resume: null                # a run folder to resume, with the config stored in it
branch_from: null           # a run or checkpoint folder to continue in a new folder, with the config stored in it
mirror: null                # a URL, such as s3://bucket/runs, to which the run folder is uploaded
stop_at: null               # save and stop after this step, as if interrupted
max_minutes: null           # save and stop when this launch has run for this many minutes
code: auto                  # which code continues a run after an edit: recorded, current, or auto; see docs/editing.md
stop_on_failure: false      # in a sweep, start no more jobs after one has failed
average_over: []            # in a sweep, keys to average the results over like seeds, such as [data.fold]
zip_keys: []                # in a sweep, keys that advance together, such as [optimizer.lr,batch.size]
halving:                    # in a sweep, drop the poor configs early
  at: []                    # the steps at which to compare them, such as [25%,50%]
  keep: 0.5                 # the share that goes on each time, rounded up
allow: []                   # findings that do not stop the run, by the name that their error shows; tables mark the run

seed: 0                     # null or negative: choose a random seed and record it
determinism: repeatable     # fast, repeatable or exact; see docs/reproducibility.md

steps: null                 # the length of the run in optimizer steps; it overrides `epochs`
epochs: 30                  # the length of the run in passes over the training data

batch:
  size: 60                  # samples per step, summed over all processes
  stages: []                # batch sizes for later steps, such as [{from_step: 101, size: 512}]
  per_step: 1               # with a data.batch_sampler, replaces `size`: its batches per step, over all processes
  micro: null               # samples per forward pass, for accumulation; auto: the most that fit; null: a process's share
  eval: null                # samples per forward pass in evaluation; null: the same as in training
  workers: 0                # DataLoader workers for each split; 0 loads data in the training process

every:                      # periods in steps; the first three also happen at the last step, and null means only then
  log: 10                   # log the means of the training metrics
  eval: 100                 # evaluate on the validation split
  save: 200                 # save a checkpoint
  norms: null               # log the norms of the gradients and the weights by module; null: never
evaluate_first: false       # also evaluate before the first step, as steps=0 does

checkpoint:
  keep: 3                   # how many of the newest checkpoints to keep, in addition to the best
  keep_best: 1              # how many of the best checkpoints to keep
  keep_every: null          # also save every N steps, and never delete those checkpoints
  minutes: 30               # also save when this many minutes have passed since the last save
  frozen: always            # once: store frozen weights once per run, and leave them out of model.pt

monitor:
  metric: val/loss          # the metric that selects the `best` checkpoint and ranks a sweep; null: none
  mode: null                # min if a lower value is better, or max; null: follows from a name such as loss or accuracy
  patience: null            # stop early after this many evaluations without improvement

clip_norm: null             # clip the gradient to this norm
skip_steps: []              # steps whose weight updates are skipped, such as those of a loss spike
on_nonfinite: fail          # on a NaN or infinite loss or gradient: fail, or skip that update
decay_biases_and_norms: true  # false: no weight decay on parameters of fewer than two dimensions
ema: null                   # a decay such as 0.999: evaluate and save a moving average of the weights
ema_warmup: null            # whether the decay rises gradually to `ema`; null: true, or as a stored run began

init_from: null             # a run folder, checkpoint or weights file to initialize the model from
init_skip: []               # modules or parameters not to load from `init_from`, such as [head]
freeze: []                  # modules or parameters not to train, such as [blocks.0,*.bias]
freeze_until: null          # the last step at which they are frozen; null: for the whole run
lr_factors: {}              # learning rate multipliers by module or parameter, such as {head: 10}

device: auto                # auto, cpu, cuda, cuda:N or mps
precision: fp32             # fp32, bf16 or fp16
tf32: false                 # on CUDA, multiply float32 matrices in TensorFloat-32, which is faster but less precise
compile: false              # torch.compile: true for fixed shapes, dynamic for varying ones
threads: null               # CPU threads per process; null: torch's default, or 1 with determinism=exact

diagnose:                   # the debug presets set these
  overfit: false            # train and validate on the first batch only
  eval_batches: null        # evaluate only this many micro-batches per process
  anomaly: false            # report the operation that first produces a NaN in the backward pass
  profile: false            # write a trace and a table of the slowest operators into profile/

writers: {}                 # filled by the writers chosen above

hydra:
  run:
    dir: outputs/${name_or_time:${name}}
  sweep:
    dir: outputs/${name_or_time:${name}}
    subdir: ${job_name:}    # made from the job's swept values
