"""What a training step and an evaluation do. Nothing here knows of configs or run folders. Start with `task.py`."""

from scaffold.loading.batch import Batch
from scaffold.loading.batches import EvalBatches, TrainBatches
from scaffold.loading.mixture import Mixture
from scaffold.loading.plan import Step
from scaffold.training.evaluation import evaluate
from scaffold.training.learner import Learner
from scaffold.training.metrics import Mean
from scaffold.training.recipe import Recipe
from scaffold.training.task import Task

__all__ = ["Batch", "EvalBatches", "Learner", "Mean", "Mixture", "Recipe", "Step", "Task", "TrainBatches", "evaluate"]
