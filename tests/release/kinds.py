"""The releases, the kinds of run that are stored for each, and what is compared after a resume."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.utils._pytree import keystr, tree_flatten_with_path

from tests.harness import logged, shards, status, weights

HERE = Path(__file__).resolve().parent
EXPERIMENT = HERE / "stored_experiment.py"
RELEASES = {"0.1": "b6bfdcf", "0.2": "3425254", "0.3": "661cc9e"}  # oldest first, each with its commit
STOP = 7  # This step is in the middle of an epoch and of a logging window, and after an evaluation.
COMMON = (
    "~model ~data +model._target_=stored_experiment.Net +data._target_=stored_experiment.Data "
    "task._target_=stored_experiment.Listing device=cpu threads=1 steps=12 batch.size=8 optimizer.lr=0.02 "
    "every={log:3,eval:5,save:4} checkpoint.keep=1"
)


@dataclass(frozen=True)
class Kind:
    overrides: dict[str, str]  # The kind exists from the first release listed, and later ones add to its overrides.
    parent: str = ""  # the overrides of a finished run that this one is a branch of
    repeats_command: bool = False  # whether it is continued by repeating its command, rather than with resume=

    def exists_in(self, release):
        return any(since in releases_up_to(release) for since in self.overrides)

    def arguments(self, release):
        arguments = [] if self.parent else COMMON.split()
        for since in releases_up_to(release):
            arguments += self.overrides.get(since, "").split()
        return arguments


def releases_up_to(release):
    versions = list(RELEASES)
    return versions[: versions.index(release) + 1]


DATA = "data._target_=stored_experiment."
TASK = "task._target_=stored_experiment."
ONE_CYCLE = (
    "~schedule +schedule._target_=torch.optim.lr_scheduler.OneCycleLR +schedule.max_lr=0.05 "
    "+schedule.total_steps=${steps}"
)
KINDS = {
    "ema": Kind({"0.1": "ema=0.9 schedule=cosine"}, repeats_command=True),
    "scheduler_and_stream": Kind({"0.1": f"{ONE_CYCLE} +lr_factors={{head:2}} {DATA}Streamed"}),
    "self_sharding_ranks": Kind({"0.1": f"distributed.nproc=2 {DATA}SelfSharded", "0.2": f"{TASK}PerRank"}),
    "fsdp_and_shared_stream": Kind({"0.1": f"distributed=fsdp distributed.nproc=2 ema=0.9 {DATA}Replayed"}),
    "sweep": Kind({"0.1": "seed=0,1 --multirun"}, repeats_command=True),
    "unfrozen_and_sampler": Kind({"0.2": f"freeze=[stem] freeze_until=5 clip_norm=1 schedule=cosine {DATA}Sampled"}),
    "objects_and_mixture": Kind(
        {
            "0.2": f"{TASK}Attributes {DATA}Mixed model._target_=stored_experiment.NoisyNet "
            "freeze=[blocks] checkpoint.frozen=once ema=0.9",
            "0.3": f"{TASK}HelperObjects",
        }
    ),
    "branch_and_workers": Kind(
        {"0.2": "branch_from=outputs/parent steps=12 schedule=wsd schedule.warmup=0 schedule.decay=6"},
        parent=f"steps=3 batch.workers=2 {DATA}Replayed",
    ),
    "earlier_rules": Kind(
        {
            "0.3": f"{TASK}OldHabits {DATA}Unshuffled +data.coin_seed=1 +data.batch_size=3 distributed.nproc=2 "
            "model._target_=stored_experiment.HeadInTraining monitor.metric=val/accuracy epochs=5 ~schedule "
            "+schedule._target_=torch.optim.lr_scheduler.CosineAnnealingLR +schedule.T_max=${epochs}"
        },
        repeats_command=True,
    ),
    "mirror_and_stages": Kind(
        {"0.3": "mirror=bucket batch.stages=[{from_step:4,size:6},{from_step:10,size:10}]"}, repeats_command=True
    ),
}


def archive_of(release):
    return HERE / f"stored_{release}.tar.xz"


def jobs_in(folder):
    """Return the run in a folder, or the jobs of the sweep in it, by their relative paths."""
    return {str(path.parent.relative_to(folder)): path.parent for path in sorted(folder.rglob("status.json"))}


def final_state(run):
    """Return what a finished run has reached, in a form that is the same for every release's checkpoints."""
    checkpoint = run / "checkpoints/latest"
    state = {"best step": status(run)["best"]["step"], "logged": {}, "optimizer": {}}
    for file in ("model.pt", "ema.pt"):
        if (checkpoint / file).exists():
            state[file] = dict(weights(run, file=file))
    for step, name, value in logged(run):
        state["logged"][f"{name} at step {step}"] = float(value)
    leaves, _ = tree_flatten_with_path([weights(run, file="training.pt"), shards(checkpoint)])
    for path, leaf in leaves:
        moment = re.search(r"exp_avg(_sq)?", keystr(path))
        if moment and isinstance(leaf, torch.Tensor) and not leaf.is_meta:
            state["optimizer"][f"{moment[0]} of shape {list(leaf.shape)}"] = leaf
    assert state["optimizer"], f"{checkpoint} has no optimizer state that this function can find."
    return state


def rounding():
    """Return a hash of a few plain training steps. Two machines with the same hash round floats identically."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        layers = torch.nn.Linear(4, 6), torch.nn.Tanh(), torch.nn.BatchNorm1d(6), torch.nn.Linear(6, 3)
        model = torch.nn.Sequential(*layers)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
        for size in (4, 6, 8, 10) * 3:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(torch.rand(size, 4)), torch.arange(size) % 3).backward()
            optimizer.step()
    values = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    return hashlib.sha256(values.numpy().tobytes()).hexdigest()
