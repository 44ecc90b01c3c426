"""train.py, which lists each fsync, by its inode, and each rename in the file `syncs`."""

import os
import sys
from pathlib import Path

import train


def note(event):
    with Path("syncs").open("a") as file:
        print(event, file=file)


def fsync(descriptor, original=os.fsync):
    original(descriptor)
    note(f"sync {os.fstat(descriptor).st_ino}")


os.fsync = fsync
sys.addaudithook(lambda event, arguments: event == "os.rename" and note(f"rename {Path(arguments[1]).name}"))
train.launch(train.train)
