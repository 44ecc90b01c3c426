"""A loop in which it is an error to wait for the GPU, once the first steps have set everything up."""

import torch

from scaffold.launch import launch


def train(run):
    task, _ = run.start()
    for step, batch in run.steps():
        run.track(task.step(batch))
        torch.cuda.set_sync_debug_mode("error" if step >= 2 and not step.last else "default")


launch(train)
