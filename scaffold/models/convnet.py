"""A small convolutional classifier."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn


class ConvNet(nn.Module):
    """A convolution and a pooling for each width, then two linear layers. Takes square images."""

    def __init__(
        self, channels: int, size: int, classes: int, widths: Sequence[int], hidden: int, dropout: float
    ) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(before, after, 3, padding=1, bias=False), nn.BatchNorm2d(after), nn.MaxPool2d(2), nn.ReLU()
            )
            for before, after in pairwise([channels, *widths])
        )
        features = widths[-1] * (size // 2 ** len(widths)) ** 2
        self.neck = nn.Sequential(nn.Flatten(), nn.Linear(features, hidden), nn.ReLU(), nn.Dropout(dropout))
        self.head = nn.Linear(hidden, classes)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]  # 1.7 times as fast on a CPU

    def forward(self, images: Tensor) -> Tensor:
        """From N×C×H×W images to N×classes logits."""
        for block in self.blocks:
            images = block(images)
        return self.head(self.neck(images))
