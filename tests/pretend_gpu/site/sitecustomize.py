"""Python imports this as it starts, in each process that has this folder on its path."""

import ctypes
import importlib
import os

ctypes.PyDLL(os.environ["PRETEND_LIBRARY"])  # first, since torch asks for its backends only once
importlib.import_module("tests.pretend_gpu.backend")
