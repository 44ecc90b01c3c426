"""train.py, which dies as soon as it has forked a child that is slow to start."""

import os
import runpy
import signal
import time

os.register_at_fork(after_in_parent=lambda: os.kill(os.getpid(), signal.SIGKILL))
os.register_at_fork(after_in_child=lambda: time.sleep(0.2))
runpy.run_module("train", run_name="__main__")
