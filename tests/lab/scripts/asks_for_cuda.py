"""train.py, after a look for CUDA that comes before the library is imported."""

import runpy

import torch

torch.cuda.is_available()
runpy.run_module("train", run_name="__main__")
