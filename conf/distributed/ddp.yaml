strategy: ddp                     # every process holds the whole model
nproc: 1                          # processes to start here; torchrun and srun start their own instead
timeout: 1800                     # seconds to wait for a stuck rank
unused_parameters: false          # allow parameters that get no gradient in some steps
sync_batchnorm: false             # BatchNorm statistics over all processes; CUDA only
blocks: []                        # class names of the model's blocks; []: the items of its ModuleLists
activation_checkpointing: false   # recompute each block in backward, to save memory
shard_size: null                  # FSDP: ranks that share one copy of the model; null: all
meta_init: false                  # FSDP: build the model without any process ever holding all of it
