"""Code that uses the GPU for more than the model's own forward pass."""

import parts
import research
import torch
from torch import nn

from scaffold.training import Task


def gpu():
    return torch.device("cuda" if torch.cuda.is_available() else "mps")


def net_built_there(**options):
    with gpu():
        return parts.Net(**options)


class Augmented(parts.Points):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return sample | {"x": sample["x"].to(gpu()) + torch.randn(8, device=gpu())}


def data_drawn_there(**_):
    train = Augmented(144, 1)
    train.x += torch.randn(144, 8, device=gpu()).cpu()
    return {"train": train, "val": Augmented(20, 2)}


def stream_drawn_there(**_):
    streams = {name: parts.StatefulFlow(points, False) for name, points in data_drawn_there().items()}
    return streams | {"sharded": False}


class Queue:
    """Takes its state as it comes, as is right after `torch.load`. Each rank's is of another length."""

    def __init__(self):
        self.rows, self.pushes = [], torch.zeros(())

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = torch.ones(3, device=gpu())

    def get_extra_state(self):
        return {"factor": self.factor}

    def set_extra_state(self, state):
        self.factor = state["factor"]


class Lookahead(torch.optim.SGD):
    def __init__(self, params, **_):
        super().__init__(params, lr=0.1)
        self.slow = [parameter.detach().clone() for parameter in self.param_groups[0]["params"]]

    @torch.no_grad()
    def step(self):
        super().step()
        for slow, fast in zip(self.slow, self.param_groups[0]["params"], strict=True):
            fast.copy_(slow.lerp_(fast, 0.5))

    def state_dict(self):
        return super().state_dict() | {"slow": self.slow}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.slow = state["slow"]


class KeepsState(research.Plain):
    def __init__(self, model, recipe):
        super().__init__(model, recipe)
        self.queue, self.scale = Queue(), Scale()

    def adjust(self, logits, labels):
        adjusted = (logits - sum(self.queue.rows)) * self.scale.factor
        assert self.queue.pushes.is_cpu
        if self.model.training:
            self.queue.rows = [logits.detach()[0] / 9, *self.queue.rows[: 1 + parts.rank()]]
            self.queue.pushes += 1
            self.scale.factor = self.scale.factor * 0.99
        return adjusted


class Critic:
    """Moves its network to where its inputs are, the first time that it is called."""

    def __init__(self):
        self.net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).requires_grad_(False).eval()

    def __call__(self, logits):
        if self.net[0].weight.device != logits.device:
            self.net.to(logits.device)
        return self.net(logits)


class MovesItsCritic(research.Plain):
    def __init__(self, model, recipe):
        super().__init__(model, recipe)
        self.critic = Critic()

    def adjust(self, logits, labels):
        return logits + self.critic(logits)


class ReadsItsLoss(research.Plain):
    def train_step(self, batch):
        return {"loss": super().train_step(batch)["loss"].total.item()}


class ConvNet(nn.Sequential):
    """Its weights are contiguous, but it makes images of rows of pixels, so BatchNorm is given channels-last."""

    def __init__(self, **_):
        super().__init__(nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 3))

    def forward(self, x):
        return super().forward(x.view(-1, 2, 2, 2).permute(0, 3, 1, 2))


class Wide(nn.Sequential):
    """100 MB, in tensors so large that the system takes their memory back as soon as they are freed."""

    def __init__(self, **_):
        super().__init__(nn.Linear(8, 2900), *(nn.Linear(2900, 2900) for _ in range(3)), nn.Linear(2900, 3))


class MeanLoss(Task):
    def forward(self, batch):
        return {"loss": torch.nn.functional.cross_entropy(self.model(batch["x"]), batch["y"], ignore_index=0)}


class SampleLoss(Task):
    def forward(self, batch):
        return {"loss": torch.nn.functional.cross_entropy(self.model(batch["x"]), batch["y"], reduction="none")}
