defaults:
  - ddp           # provides the other keys
  - _self_

strategy: fsdp    # parameters, gradients and optimizer state are sharded, block by block
