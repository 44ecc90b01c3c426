"""PPO on CartPole: rollouts of each rank's own, four updates a step, a torch scheduler, and two optimizers."""

from dataclasses import replace
from functools import partial

import gymnasium
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical
from torch.optim.lr_scheduler import LinearLR

from scaffold.loading.no_data import NoData as Data  # noqa: F401
from scaffold.seeding import reseed
from scaffold.training import Learner, Task

OVERRIDES = (
    *("batch.micro=8", "monitor.metric=val/return", "monitor.mode=max", "~schedule.warmup", "clip_norm=0.5"),
    *("schedule._target_=torch.optim.lr_scheduler.LinearLR", "+schedule.end_factor=0.1", "+schedule.total_iters=8"),
)


def Model(outputs=2):
    torch.manual_seed(outputs)
    return nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, outputs))


@torch.no_grad()
def roll_out(env, actor, critic, length):
    state, rows = env.reset(seed=np.random.randint(10**6))[0], []
    for _ in range(length):
        policy = Categorical(logits=actor(torch.as_tensor(state)))
        action = policy.sample()
        following, reward, ended, _, _ = env.step(action.item())
        goal = reward + 0.9 * (not ended) * critic(torch.as_tensor(following))[0]
        rows.append(
            (torch.as_tensor(state), action, policy.log_prob(action), goal, goal - critic(torch.as_tensor(state))[0])
        )
        state = env.reset()[0] if ended else following
    return torch.utils.data.default_collate(rows)


def actor_losses(actor, rollout):
    states, actions, old, _, advantages = rollout
    ratio = (Categorical(logits=actor(states)).log_prob(actions) - old).exp()
    return -torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)


def critic_losses(critic, rollout):
    return (critic(rollout[0])[:, 0] - rollout[3]) ** 2


def greedy_return(actor):
    env = gymnasium.make("CartPole-v1")
    state, total, is_over = env.reset(seed=0)[0], 0, False
    while not is_over:
        state, reward, ended, cut, _ = env.step(actor(torch.as_tensor(state)).argmax().item())
        total, is_over = total + reward, ended or cut
    return total


class Port(Task):
    def __init__(self, model, recipe):
        super().__init__(model, recipe)
        self.env, self.critic = gymnasium.make("CartPole-v1"), Model(1)
        self.critic_learner = Learner(
            self.critic, replace(recipe, optimizer=partial(torch.optim.SGD, lr=0.2)), "critic"
        )

    def train_step(self, batch):
        for number, micro in enumerate(batch.micros):
            batch.generators.reseed(batch.seed, "own", batch.step, micro.start)
            batch.micros[number] = micro._replace(data=roll_out(self.env, self.model, self.critic, micro.size))
        for _ in range(4):
            values = self.learner.update(lambda rollout: {"loss": actor_losses(self.model, rollout)}, batch)
            values |= self.critic_learner.update(lambda rollout: {"loss": critic_losses(self.critic, rollout)}, batch)
        return values

    def summarize(self, outputs):
        return {"return": greedy_return(self.model)}


def plain():
    env, actor, critic = gymnasium.make("CartPole-v1"), Model(), Model(1)
    optimizers = torch.optim.SGD(actor.parameters(), lr=0.05, momentum=0.9), torch.optim.SGD(critic.parameters(), 0.2)
    schedulers = [LinearLR(optimizer, end_factor=0.1, total_iters=8) for optimizer in optimizers]
    for step in range(1, 9):
        parts = []
        for start in (0, 8):
            reseed(0, "own", step, start)
            parts.append(roll_out(env, actor, critic, 8))
        rollout = [torch.cat(column) for column in zip(*parts, strict=True)]
        for _ in range(4):
            for module, losses, optimizer in zip(
                (actor, critic), (actor_losses, critic_losses), optimizers, strict=True
            ):
                optimizer.zero_grad()
                losses(module, rollout).mean().backward()
                nn.utils.clip_grad_norm_(module.parameters(), 0.5)
                optimizer.step()
        for scheduler in schedulers:
            scheduler.step()
    return actor.state_dict(), {"val/return": greedy_return(actor)}
