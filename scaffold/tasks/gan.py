"""A generative adversarial network: an example of a task with two optimizers."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from scaffold.images import grid
from scaffold.training import Batch, Learner, Recipe, Task


class GAN(Task):
    """`model` turns noise into images, and `critic` tells them from real ones."""

    def __init__(self, model: nn.Module, recipe: Recipe, critic: nn.Module, noise: int) -> None:
        super().__init__(model, recipe)
        self.critic = critic
        self.noise = noise
        self.critic_learner = Learner(critic, recipe, name="critic")

    def train_step(self, batch: Batch) -> dict[str, Any]:
        """Update the critic, and then the generator against the updated critic."""
        critic_values = self.critic_learner.update(self.critic_loss, batch)
        generator_values = self.learner.update(self.forward, batch)
        return critic_values | generator_values

    def critic_loss(self, batch: Any) -> dict[str, Tensor]:
        """The logistic loss of telling real images from generated ones."""
        real, _ = batch
        with torch.no_grad():
            fake = self.generate(len(real))
        return {"loss": softplus(-self.critic(real)) + softplus(self.critic(fake))}

    def forward(self, batch: Any) -> dict[str, Any]:
        """The generator's non-saturating loss."""
        real, _ = batch
        fake = self.generate(len(real))
        return {"loss": softplus(-self.critic(fake)), "outputs": (real, fake)}

    def summarize(self, outputs: Any) -> dict[str, Tensor]:
        """The energy distance between real and generated pixels: about 0 only if they are distributed alike."""
        real, fake = (images.flatten(1).float().cpu() for images in outputs)  # MPS has no `pdist`.
        return {"distance": 2 * torch.cdist(real, fake).mean() - torch.pdist(real).mean() - torch.pdist(fake).mean()}

    def illustrate(self, batch: Any) -> dict[str, Any]:
        """A grid of generated images."""
        return {"samples": grid(self.generate(100).permute(0, 2, 3, 1))}

    def generate(self, count: int) -> Tensor:
        """Images from fresh noise."""
        return self.model(torch.randn(count, self.noise, device=self.recipe.device))
