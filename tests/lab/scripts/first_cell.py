"""The first cell of a notebook. The later cells use its names."""

import os  # noqa: F401
import sys

import torch

from scaffold.env import project_folder
from scaffold.launch import launch  # noqa: F401
from train import train  # noqa: F401

lab = project_folder() / "tests/lab"
sys.path.append(str(lab))
import parts  # noqa: E402


class Mine(parts.Tripwire):
    pass


torch.set_num_threads(2)
torch.ones(999, 999).exp() @ torch.ones(999, 999)  # This starts threads, which a fork does not get.
overrides = ["--config-dir", str(lab / "conf"), "experiment=lab", "task._target_=__main__.Mine", "threads=1"]
