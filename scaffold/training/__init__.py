"""What a step is, in plain Python: nothing here knows of configs or run folders."""

from scaffold.training.batches import Batch, Step, TrainBatches
from scaffold.training.evaluation import EvalBatches, evaluate
from scaffold.training.learner import Learner
from scaffold.training.metrics import Mean
from scaffold.training.recipe import Recipe
from scaffold.training.task import Task

__all__ = ["Batch", "EvalBatches", "Learner", "Mean", "Recipe", "Step", "Task", "TrainBatches", "evaluate"]
