"""train.py, with its children spawned as on macOS and Windows."""

from scaffold.launch import launch, processes
from train import train

processes.START_METHOD = "spawn"
if __name__ == "__main__":
    launch(train)
