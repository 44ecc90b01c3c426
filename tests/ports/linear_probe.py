"""A linear probe on a frozen transformers ResNet, whose BatchNorm must not move."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset
from transformers import ResNetConfig, ResNetModel

from scaffold.training import Task

OVERRIDES = ()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        config = ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
        self.backbone = ResNetModel(config).requires_grad_(False).eval()
        self.head = nn.Linear(16, 3)

    def forward(self, images):
        return self.head(self.backbone(images).pooler_output.flatten(1) / 10)


class Data:
    def __init__(self):
        images = torch.randn(153, 3, 16, 16, generator=torch.Generator().manual_seed(0))
        labels = images.mean((2, 3)).argmax(1)
        self.train, self.val = TensorDataset(images[:128], labels[:128]), TensorDataset(images[128:], labels[128:])
        self.sampler = range(128)


class Port(Task):
    def forward(self, batch):
        return {"loss": cross_entropy(self.model(batch[0]), batch[1])}


def plain():
    model, data = Model(), Data()
    optimizer = torch.optim.SGD(model.head.parameters(), lr=0.05, momentum=0.9)
    for images, labels in DataLoader(data.train, 16):
        optimizer.zero_grad()
        cross_entropy(model(images), labels).backward()
        optimizer.step()
    images, labels = data.val.tensors
    return model.state_dict(), {"val/loss": cross_entropy(model.eval()(images), labels).item()}
