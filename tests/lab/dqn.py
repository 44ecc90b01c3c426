"""A DQN on gymnasium, with stable-baselines3's replay buffer, and no line for saving."""

import copy
import os
import signal

import gymnasium
import numpy as np
import torch
from stable_baselines3.common.buffers import ReplayBuffer
from torch import nn

from scaffold.training import Task


def network(**_):
    return nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2))


class DQN(Task):
    def __init__(self, model, recipe):
        super().__init__(model, recipe)
        self.target = copy.deepcopy(model).requires_grad_(False)
        self.env = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("CartPole-v1"))
        self.env.action_space.seed(0)
        self.replay = ReplayBuffer(10_000, self.env.observation_space, self.env.action_space, device="cpu")
        self.observation, _ = self.env.reset(seed=0)

    def train_step(self, batch):
        if str(batch.step) == os.environ.get("KILL"):
            os.kill(os.getpid(), signal.SIGKILL)
        greedy = self.model(torch.as_tensor(self.observation)).argmax().item()
        action = self.env.action_space.sample() if np.random.rand() < 0.3 else greedy
        following, reward, ended, cut, info = self.env.step(action)
        self.replay.add(self.observation, following, np.array(action), reward, ended, [{}])
        self.observation = self.env.reset()[0] if ended or cut else following
        values = {"return": info["episode"]["r"]} if "episode" in info else {}
        if batch.step % 50 == 0:
            self.target.load_state_dict(self.model.state_dict())
        return values | (self.learner.update(self.forward, batch) if batch.step % 4 == 0 else {})

    def forward(self, batch):
        rows = self.replay.sample(len(batch))
        goal = rows.rewards + 0.99 * (1 - rows.dones) * self.target(rows.next_observations).amax(1, keepdim=True)
        return {"loss": (self.model(rows.observations).gather(1, rows.actions) - goal).square()}
