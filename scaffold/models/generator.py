"""Define the generator of the GAN example."""

from torch import nn


class Generator(nn.Sequential):
    """This network maps N×noise random numbers to N×1×size×size greyscale images with values in 0..1."""

    def __init__(self, noise: int, hidden: int, size: int) -> None:
        super().__init__(
            nn.Linear(noise, hidden),
            nn.LeakyReLU(0.2),
            nn.Linear(hidden, hidden),
            nn.LeakyReLU(0.2),
            nn.Linear(hidden, size * size),
            nn.Sigmoid(),
            nn.Unflatten(1, (1, size, size)),
        )
