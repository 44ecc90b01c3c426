"""Train a generative adversarial network. This example shows a task with two optimizers."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from scaffold.images import grid
from scaffold.training import Batch, Learner, Recipe, Task


class GAN(Task):
    """`model` generates images from `noise` random numbers each, and `critic` tells them from real images."""

    def __init__(self, model: nn.Module, recipe: Recipe, critic: nn.Module, noise: int) -> None:
        super().__init__(model, recipe)  # This creates `self.learner`, which updates the generator.
        self.critic = critic
        self.noise = noise
        self.critic_learner = Learner(critic, recipe, name="critic")

    def train_step(self, batch: Batch) -> dict[str, Any]:
        """Update the critic, and then update the generator against the new critic."""
        critic_values = self.critic_learner.update(self.critic_loss, batch)
        generator_values = self.learner.update(self.forward, batch)
        return critic_values | generator_values

    def critic_loss(self, batch: Any) -> dict[str, Tensor]:
        """Return the critic's logistic loss for telling real images from generated ones."""
        real, _ = batch
        with torch.no_grad():
            fake = self.generate(len(real))
        real_loss = softplus(-self.critic(real))
        fake_loss = softplus(self.critic(fake))
        return {"loss": real_loss + fake_loss}

    def forward(self, batch: Any) -> dict[str, Any]:
        """Return the generator's non-saturating loss. An evaluation collects the "outputs" for `summarize`."""
        real, _ = batch
        fake = self.generate(len(real))
        loss = softplus(-self.critic(fake))
        return {"loss": loss, "outputs": (real, fake)}

    def summarize(self, outputs: Any) -> dict[str, Tensor]:
        """Return the energy distance between all real and generated images.

        The distance is close to 0 only if the two have the same distribution.
        """
        real, fake = outputs
        real = real.flatten(1).float().cpu()  # MPS has no `pdist`.
        fake = fake.flatten(1).float().cpu()
        real_to_fake = torch.cdist(real, fake).mean()
        real_to_real = torch.pdist(real).mean()
        fake_to_fake = torch.pdist(fake).mean()
        return {"distance": 2 * real_to_fake - real_to_real - fake_to_fake}

    def illustrate(self, batch: Any) -> dict[str, Any]:
        """Show a grid of generated images."""
        images = self.generate(100)
        channels_last = images.permute(0, 2, 3, 1)
        return {"samples": grid(channels_last)}

    def predict(self, batch: Any) -> dict[str, Tensor]:
        """Return the probability that the critic gives each image of being real."""
        return {"real": self.critic(batch[0]).float().sigmoid().flatten()}

    def generate(self, count: int) -> Tensor:
        """Generate `count` images from new random noise."""
        noise = torch.randn(count, self.noise, device=self.recipe.device)
        return self.model(noise)
