"""Checks that every parameter that gets a gradient is trained, and that the ranks' copies stay the same."""

import logging
from collections.abc import Iterator

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from scaffold.base.findings import Finding
from scaffold.checks.base import Check
from scaffold.distributed.collectives import all_gather_object, local_part, world_size
from scaffold.errors import comma_list
from scaffold.nested.tree import leaves
from scaffold.nested.wrappers import is_wrapper
from scaffold.state.hashing import hash_of
from scaffold.training import Batch, Task
from scaffold.training.parts import Parts
from scaffold.training.rates import HOW_TO_ADD_PARAMETERS

log = logging.getLogger(__name__)


class WeightsCheck(Check):
    """Looks at the task's weights after a launch's first step, and before each save."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self._has_warned = False

    def after_first_step(self, batch: Batch) -> Iterator[Finding]:
        return self.before_save(batch.step)

    def before_save(self, step: int) -> Iterator[Finding]:
        parts = Parts.of(self.task)
        optimized = _optimized_parameters(parts)
        if world_size() > 1:
            yield from _check_replicas(parts, optimized, step)
        if self.task.recipe.parallel.is_sharded:
            yield from _check_sharded_optimizer_state(parts)
        self._warn_of_added_parameters(parts, optimized)
        yield from _check_modules_without_optimizer(parts, optimized)

    def _warn_of_added_parameters(self, parts: Parts, optimized: set[Tensor]) -> None:
        """A plain loop would not train them either."""
        added = []
        for learner in parts.learners.values():
            for name, parameter in learner.trained.added_since_construction().items():
                if parameter not in optimized:
                    added.append(name)
        if added and not self._has_warned:
            self._has_warned = True
            log.warning("Nothing trains %s, which a step has added. %s", comma_list(added, 3), HOW_TO_ADD_PARAMETERS)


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


def _check_sharded_optimizer_state(parts: Parts) -> Iterator[Finding]:
    """A sharded checkpoint would hold an 8-bit optimizer's state as plain tensors, which that cannot load."""
    names = set()
    for learner in parts.learners.values():
        for updater in learner.updaters:
            state = leaves(list(getattr(updater.optimizer, "state", {}).values())).values()
            if any(isinstance(value, Tensor) and is_wrapper(local_part(value)) for value in state):
                names.add(type(updater.optimizer).__name__)
    for name in max(all_gather_object(sorted(names))):
        message = f"Under FSDP, a resume cannot restore the quantized state of {name}. Use DDP, or another optimizer."
        yield Finding("state_lost", message)


def _check_modules_without_optimizer(parts: Parts, optimized: set[Tensor]) -> Iterator[Finding]:
    """A module needs no optimizer if it gets no gradient, or is in eval mode, as a perceptual loss's network is."""
    accounted_for = set(optimized)
    for learner in parts.learners.values():
        accounted_for.update(learner.module.parameters())
    held = {name: [value] for name, value in vars(parts.task).items() if isinstance(value, nn.Parameter)}
    for name, module in parts.modules.items():
        held[name] = []
        for layer in module.modules():
            if layer.training:
                held[name] += layer.parameters(recurse=False)
    untrained = []
    for name, parameters in held.items():
        if any(parameter.grad is not None and parameter not in accounted_for for parameter in parameters):
            untrained.append(name)
    for name in max(all_gather_object(untrained)):
        message = (
            f"Nothing trains the task's {name}. Move it into the model, or give it a Learner. If it is meant to stay "
            "as it is, call its `requires_grad_(False)`."
        )
        yield Finding("untrained", message)
