"""Folds, unlabelled data and a task that predicts; and a model that fits only small micro-batches."""

import os

import torch
from debugged import Classify, InOrder, Model
from parts import Points
from torch.utils.data import Subset


class Unlabelled(Points):
    def __getitem__(self, index):
        return {"x": self.x[index], "name": f'={index},"é"'}


class Data:
    def __init__(self, fold=0, **_):
        labelled = Points(90, 1)
        self.train = Subset(labelled, [index for index in range(90) if index % 3 != fold])
        self.val = Subset(labelled, range(fold, 90, 3))
        self.new = Unlabelled(2100, 3)
        self.more = {"stream": InOrder(self.new)}


class Predicts(Classify):
    def predict(self, batch):
        return {"id": batch["name"], "p": self.model(batch["x"]).softmax(1)}


class Hungry(Model):
    """There is room for 9 samples, or for 7 on rank 1. Once the optimizer has its state, 2 fewer fit."""

    calls = 0

    def forward(self, x):
        Hungry.calls += self.training
        has_stepped = self.head.weight.ne(vars(self).setdefault("_first", self.head.weight.detach().clone())).any()
        if self.training and len(x) > 9 - 2 * (os.environ.get("RANK") == "1") - 2 * has_stepped:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return super().forward(x) * (1 + Hungry.calls / 100)
