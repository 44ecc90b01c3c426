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
        self.critic, self.noise = critic, noise
        self.critic_learner = Learner(critic, recipe, name="critic")

    def train_step(self, batch: Batch) -> dict[str, Any]:
        return self.critic_learner.update(self.critic_loss, batch) | self.learner.update(self.forward, batch)

    def critic_loss(self, batch: Any) -> dict[str, Tensor]:
        real, _ = batch
        with torch.no_grad():
            fake = self.generate(len(real))
        return {"loss": softplus(-self.critic(real)) + softplus(self.critic(fake))}

    def forward(self, batch: Any) -> dict[str, Any]:
        real, _ = batch
        fake = self.generate(len(real))
        return {"loss": softplus(-self.critic(fake)), "outputs": (real, fake)}

    def summarize(self, outputs: Any) -> dict[str, Tensor]:
        """The energy distance between real and generated pixels: about 0 only if they are distributed alike."""
        real, fake = (images.flatten(1).float() for images in outputs)
        return {"distance": 2 * torch.cdist(real, fake).mean() - torch.pdist(real).mean() - torch.pdist(fake).mean()}

    def illustrate(self, batch: Any) -> dict[str, Any]:
        return {"samples": grid(self.generate(100).permute(0, 2, 3, 1))}

    def generate(self, count: int) -> Tensor:
        return self.model(torch.randn(count, self.noise, device=self.recipe.device))
