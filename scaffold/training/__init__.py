"""What a training step and an evaluation are, in plain Python: nothing here knows of configs or run folders.

Start with `task.py`, and then `learner.py`, which makes one update from the settings in `recipe.py`.
`evaluation.py` scores a split, `metrics.py` takes the means, and `state.py` finds what a checkpoint holds of a task.
"""

from scaffold.loading.batches import Batch, EvalBatches, TrainBatches
from scaffold.loading.orders import Mixture
from scaffold.loading.plan import Step
from scaffold.training.evaluation import evaluate
from scaffold.training.learner import Learner
from scaffold.training.metrics import Mean
from scaffold.training.recipe import Recipe
from scaffold.training.task import Task

__all__ = ["Batch", "EvalBatches", "Learner", "Mean", "Mixture", "Recipe", "Step", "Task", "TrainBatches", "evaluate"]
