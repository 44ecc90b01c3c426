"""What the fork server behind `Process` does once, so that the processes forked from it need not."""

import gc

import torch.distributed.checkpoint
import torch.distributed.fsdp
import torch.distributed.run
import torch.profiler  # noqa: F401

from scaffold.launch.compose import Composer
from scaffold.launch.processes import prepare_to_fork
from tests.harness import ROOT

# The first composition in a process finds Hydra's plugins, builds its parsers' tables and parses the YAML files.
composer = Composer(config_dir=str(ROOT / "tests/lab/conf"))
composer.compose(["name=a", "steps=1", "every={log:1,eval:null}", "+lr_factors={head:0.5}", "freeze=[head]"])
composer.compose(["experiment=lab", "distributed=fsdp", "optimizer=sgd"])
del composer

prepare_to_fork()
gc.freeze()  # A child's garbage collector would otherwise visit, and so copy, all of the server's memory.
