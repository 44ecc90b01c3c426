"""Checks that every parameter that gets a gradient is trained, and that the ranks' copies stay the same."""

from collections.abc import Iterator

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from scaffold.base.findings import Finding
from scaffold.checks.base import Check
from scaffold.distributed.collectives import all_gather_object, world_size
from scaffold.errors import comma_list
from scaffold.state.hashing import hash_of
from scaffold.training import Batch, Task
from scaffold.training.parts import Parts
from scaffold.training.rates import HOW_TO_ADD_PARAMETERS


class WeightsCheck(Check):
    """Looks at the task's weights after a launch's first step, and before each save."""

    def __init__(self, task: Task) -> None:
        self.task = task

    def after_first_step(self, batch: Batch) -> Iterator[Finding]:
        return self.before_save(batch.step)

    def before_save(self, step: int) -> Iterator[Finding]:
        parts = Parts.of(self.task)
        optimized = _optimized_parameters(parts)
        if world_size() > 1:
            yield from _check_replicas(parts, optimized, step)
        yield from _check_added_parameters(parts, optimized)
        yield from _check_modules_without_optimizer(parts, optimized)


def _optimized_parameters(parts: Parts) -> set[Tensor]:
    optimized: set[Tensor] = set()
    for learner in parts.learners.values():
        for updater in learner.updaters:
            optimized.update(updater.parameters)
    for optimizer in parts.optimizers.values():
        for group in optimizer.param_groups:
            optimized.update(group["params"])
    return optimized


def _check_replicas(parts: Parts, optimized: set[Tensor], step: int) -> Iterator[Finding]:
    tensors = {name: value for name, value in vars(parts.task).items() if isinstance(value, Tensor)}
    for name, module in parts.modules.items():
        tensors.update(module.named_parameters(name))
    hashes = {}
    for name, tensor in tensors.items():
        if tensor in optimized and not isinstance(tensor, DTensor):
            hashes[name] = hash_of(tensor)
    main_hashes, *other_hashes = all_gather_object(hashes)
    differing = []
    for name, expected in main_hashes.items():
        if any(rank_hashes.get(name) != expected for rank_hashes in other_hashes):
            differing.append(name)
    if differing:
        yield Finding(
            "replicas_differ",
            f"After step {step}, the ranks' copies of {comma_list(differing, 3)} differ, and `model.pt` has rank 0's. "
            "Only a Learner averages gradients, so give one to each trained module. If you change weights by hand, "
            "make the same change on every rank.",
        )


def _check_added_parameters(parts: Parts, optimized: set[Tensor]) -> Iterator[Finding]:
    added = []
    for learner in parts.learners.values():
        for name, parameter in learner.trained.added_since_construction().items():
            if parameter not in optimized:
                added.append(name)
    if added:
        message = f"Nothing trains {comma_list(added, 3)}, which a step has added. {HOW_TO_ADD_PARAMETERS}"
        yield Finding("added_parameters", message)


def _check_modules_without_optimizer(parts: Parts, optimized: set[Tensor]) -> Iterator[Finding]:
    """A module that gets no gradient, such as an average that the task keeps, needs no optimizer."""
    accounted_for = set(optimized)
    for learner in parts.learners.values():
        accounted_for.update(learner.module.parameters())
    held = {name: [value] for name, value in vars(parts.task).items() if isinstance(value, nn.Parameter)}
    for name, module in parts.modules.items():
        held[name] = list(module.parameters())
    for name, parameters in held.items():
        if any(parameter.grad is not None and parameter not in accounted_for for parameter in parameters):
            message = f"Nothing trains the task's {name}: move it into the model, give it a Learner, or freeze it."
            yield Finding("untrained", message)
