strategy: ddp                     # every process holds the whole model
nproc: 1                          # processes to start on this machine; torchrun and srun start their own instead
timeout: 1800                     # seconds to wait for a stuck rank
unused_parameters: false          # allow parameters that get no gradient in some steps
sync_batchnorm: false             # compute BatchNorm statistics over all processes; CUDA only
blocks: []                        # class names of the model's blocks; []: the items of its ModuleLists
activation_checkpointing: false   # recompute each block in the backward pass, to save memory
shard_size: null                  # FSDP: how many ranks share one copy of the model; null: all
meta_init: false                  # FSDP: build the model on the meta device, so that no process holds all of it
