"""A loop in which it is an error to wait for the GPU, except in the first two steps and while it logs."""

import torch

from scaffold.launch import launch


def train(run):
    task, _ = run.start()
    for step, batch in run.steps():
        run.track(task.step(batch))
        torch.cuda.set_sync_debug_mode("default")
        if step.due(run.every.log):
            run.log()
        if step >= 2 and not step.last:
            torch.cuda.set_sync_debug_mode("error")


launch(train)
