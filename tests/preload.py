"""What the server behind `Process` does once, so that the processes forked from it need not."""

import torch.distributed.checkpoint  # noqa: F401

import tests.harness  # noqa: F401
from scaffold.launch.processes import prepare_to_fork

prepare_to_fork()
