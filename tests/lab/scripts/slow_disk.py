"""train.py, where rank 1 is slow to open the files of a checkpoint."""

import os
import runpy
import sys
import time


def dawdle(event, arguments):
    if event == "open" and ".writing_" in str(arguments[0]) and os.environ.get("RANK") == "1":
        time.sleep(0.2)


sys.addaudithook(dawdle)
runpy.run_module("train", run_name="__main__")
