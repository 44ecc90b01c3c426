"""Defines the model. It can be any nn.Module."""

from torch import nn


class Model(nn.Sequential):
    def __init__(self, classes: int, width: int) -> None:
        super().__init__(
            nn.Linear(2, width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, classes),
        )
