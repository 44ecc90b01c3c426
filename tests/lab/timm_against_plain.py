"""Run in the environment that has timm: its optimizer factory and its scheduler, against a plain loop."""

from functools import partial

import timm
import torch
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler, PlateauLRScheduler
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from scaffold.tasks.classification import Classification
from scaffold.training import Recipe, TrainBatches


def make_model():
    torch.manual_seed(0)
    return timm.create_model("resnet10t", num_classes=3).double()


data = TensorDataset(torch.randn(16, 3, 32, 32).double(), torch.arange(16) % 3)
make_optimizer = partial(create_optimizer_v2, opt="lamb", lr=0.01, weight_decay=0.1)
make_schedule = partial(CosineLRScheduler, t_initial=6, warmup_t=2, warmup_lr_init=0.001, t_in_epochs=False)
task = Classification(make_model(), Recipe(make_optimizer, make_schedule, steps=6))
model = make_model()
optimizer = make_optimizer(model)
schedule = make_schedule(optimizer)
for step, batch in TrainBatches(data, 8, 6).after():
    task.step(batch)
    images, labels = batch.micros[0].data
    optimizer.zero_grad()
    cross_entropy(model(images), labels).backward()
    optimizer.step()
    schedule.step_update(step)
torch.testing.assert_close(task.model.state_dict(), model.state_dict())
assert not model.fc.weight.equal(make_model().fc.weight)

plateau = partial(PlateauLRScheduler, warmup_t=2, warmup_lr_init=0.001)
task, rates = Classification(make_model(), Recipe(make_optimizer, plateau)), []
for step, batch in TrainBatches(data, 8, 12).after():
    task.step(batch)
    if step % 3 == 0:
        rates.append(task.learner.lr)
        task.learner.rates.observe(1 / step)
torch.testing.assert_close(rates, [0.001, 0.0055, 0.01, 0.01])  # The warm-up counts evaluations.
print("The weights agree.")
