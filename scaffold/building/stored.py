"""Loads or evaluates a stored run without continuing it. This runs the code that the run's config names."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from hydra.core.utils import setup_globals
from omegaconf import DictConfig, OmegaConf
from torch import nn

from scaffold.base.findings import allowing, report
from scaffold.base.formats import flatten
from scaffold.base.ownership import targets_as_user_code
from scaffold.base.patterns import is_within
from scaffold.base.unseeded import new_rngs_seeded
from scaffold.building.build import build, build_model, build_task
from scaffold.building.data import Data, build_source, build_split
from scaffold.building.device import set_up_torch
from scaffold.building.pretrained import load_initial_weights, open_weights
from scaffold.building.resolvers import import_resolvers, require_resolvers
from scaffold.building.splits import changed_splits, data_changed, describe_splits
from scaffold.checkpoint.contents import CheckpointState
from scaffold.checkpoint.format import read_state, read_weights
from scaffold.config.changes import as_stored
from scaffold.config.check import OwnKeys, checked, for_one_process
from scaffold.config.monitor import mode_of
from scaffold.config.resolve import RUN_FOLDER, WORKING_FOLDER, as_written, resolve_lengths, with_pins, writable_copy
from scaffold.config.schema import BUILT_SECTIONS, DEFAULTS
from scaffold.errors import Mistake, comma_list
from scaffold.folder.checkpoints import Damaged, check_files
from scaffold.folder.download import fetch_checkpoint, fetch_weights
from scaffold.folder.folder import RunFolder, open_run
from scaffold.folder.status import Status
from scaffold.folder.upgrade import first_batch_sizes, total_steps
from scaffold.loading.plan import BatchPlan
from scaffold.seeding import generators_kept
from scaffold.state.encoding import decode
from scaffold.training.evaluation import Evaluation, Split, evaluate_set, sets_of
from scaffold.training.parts import Parts
from scaffold.training.task import Task
from scaffold.training.task_state import TaskState, load_parts

T = TypeVar("T")
READ_ATTEMPTS = 5
# These keys say where a run begins and where its output goes, so they do not matter once it is trained.
UNUSED_AFTER_TRAINING = {"name", "mirror", "writers", "every", "checkpoint", "average_over", "init_from", "branch_from"}
NEEDED_BY_TASK = {*BUILT_SECTIONS, *DEFAULTS} - UNUSED_AFTER_TRAINING


def load_model(
    folder: str | Path, checkpoint: str | int | None = None, ema: bool = True, part: str | None = None
) -> nn.Module:
    """Return a run's model on the CPU, in eval mode, with the weights of the checkpoint `best`, `latest` or a step.

    If the run keeps an EMA, the model gets the averaged weights, which the run evaluated, unless `ema=False`.
    `part` names another module of the task instead, such as `"teacher"`, or a submodule, such as `"model.encoder"`.
    In `part`, `"model"` has the trained weights, and `"ema"` is the model with the averaged ones.
    """
    with open_run(folder, "code", "launches") as location:
        run, checkpoint_in_path = RunFolder.with_checkpoint(location)
        if checkpoint is None:
            checkpoint = checkpoint_in_path
        return load_part(run, checkpoint, ema, part)


def load_part(run: RunFolder, checkpoint: str | int | None, ema: bool, part: str | None) -> nn.Module:
    """Do what `load_model` does, for a run that is already open. The global RNGs are left unchanged."""
    name = part or "model"
    top_name = name.partition(".")[0]
    stored_config = OmegaConf.create(run.whole_config())
    with generators_kept(), _surroundings_of(run, stored_config) as config:
        if top_name == "model":
            model = _restore_model(run, config, checkpoint, ema=ema and part is None)
            top_modules = {"model": model}
        elif top_name == "ema" and config.ema is not None:
            top_modules = {"ema": _restore_model(run, config, checkpoint, ema=True)}
        else:
            top_modules = Parts.of(_restore_task(run, config, checkpoint)).modules

    modules: dict[str, nn.Module] = {}
    for prefix, module in top_modules.items():
        modules.update(module.named_modules(prefix=prefix, remove_duplicate=False))
    if name not in modules:
        outermost_first = sorted(modules, key=lambda path: path.count("."))
        raise Mistake(f"The task has no module {part}. It has {comma_list(outermost_first)}.")
    return modules[name].eval()


def load_task(run: RunFolder, checkpoint: str | int | None) -> Task:
    """Return a run's whole task, on the CPU."""
    with generators_kept(), _surroundings_of(run, OmegaConf.create(run.whole_config())) as config:
        return _restore_task(run, config, checkpoint)


def untrained_model(run: RunFolder) -> nn.Module:
    """Return a run's model as someone else would build it: with another seed, and with nothing loaded."""
    with generators_kept(), _surroundings_of(run, OmegaConf.create(run.whole_config())) as config:
        config.seed += 1
        return _build_model_of(run, config)


def _restore_model(run: RunFolder, config: DictConfig, checkpoint: str | int | None, ema: bool) -> nn.Module:
    """Build the model, without the task if possible, and load its weights or the EMA's."""

    def read(path: Path) -> dict[str, Any]:
        fetch_weights(run, path, ema)
        return read_weights(path, ema=ema)

    weights = read_checkpoint(run, checkpoint, read)
    model = _build_model_of(run, config)
    load_parts({"the model": model}, {"the model": decode(weights)})
    return model


def _build_model_of(run: RunFolder, config: DictConfig) -> nn.Module:
    status = run.status()
    if status.task_changes_model:
        return _build_task_of(run, config).model
    config = _with_numbers_from_data(config, status)
    needs_data = _takes_arguments_from_data(config, "model")
    needed = ["model", "seed"]
    if needs_data:
        needed.append("data")
    if not status.sizes:  # Lengths such as `3ep` must then be worked out from the config.
        needed += ["steps", "epochs", "batch.size"]
    require_resolvers(config, needed)

    config = with_recorded_lengths(config, status)
    source = build_source(config) if needs_data else None
    model = build_model(config, source)
    model.to("cpu")  # Some layers quantize their weights when they are first moved, as they were for training.
    return model


def _restore_task(run: RunFolder, config: DictConfig, checkpoint: str | int | None) -> Task:
    """Build the whole task on the CPU, and load its state."""
    state = read_whole_checkpoint(run, checkpoint)
    task = _build_task_of(run, config)
    state["ranks"] = [[]]  # Use rank 0's state.
    TaskState(task).load_state_dict(state)
    return task


def _build_task_of(run: RunFolder, config: DictConfig) -> Task:
    config = _with_numbers_from_data(config, run.status())
    needs_data = _takes_arguments_from_data(config, "model") or _takes_arguments_from_data(config, "task")
    needed = set(NEEDED_BY_TASK)
    if not needs_data:
        needed.remove("data")
    require_resolvers(config, needed)

    config = for_one_process(config)
    config.compile = False
    config.monitor.mode = mode_of(config.monitor)
    config = with_recorded_lengths(config, run.status())
    source = build_source(config) if needs_data else None
    with allowing(config.allow):
        return build_task(config, torch.device("cpu"), source, rules=run.status().rules).task


def _with_numbers_from_data(config: DictConfig, status: Status) -> DictConfig:
    """Return the config with the numbers that the run took from its data in place of the model's ???."""
    filled = writable_copy(config)
    for name, value in status.numbers_from_data.items():
        filled.model[name] = value
    return filled


def _takes_arguments_from_data(config: DictConfig, section: str) -> bool:
    """Return whether a section leaves an argument as ???, for the data object to fill in."""
    return any(OmegaConf.is_missing(config[section], name) for name in config[section])


def with_recorded_lengths(config: DictConfig, status: Status) -> DictConfig:
    """Turn lengths such as `3ep` and `10%` into steps, from the status and without loading the data.

    The arguments of the model or the task may be such lengths.
    """
    plan = BatchPlan(status.sizes or first_batch_sizes(config))
    config.steps = total_steps(status, config)
    epoch_length = status.samples_per_epoch
    if not epoch_length:
        return config

    def epochs_to_steps(epochs: Any, *_: Any) -> Any:
        return plan.steps_to(epochs * epoch_length)

    return resolve_lengths(config, epochs_to_steps)


class Restored(NamedTuple):
    """Holds a task with the state of a checkpoint, and its data."""

    step: int
    config: DictConfig
    task: Task
    data: Data
    source: Any  # the user's data object

    def batches_of(self, dataset: Any, name: str) -> Split:
        """Return the batches with which to evaluate a dataset of the data object."""
        return build_split(dataset, name, self.source, self.config, self.task.recipe.device, self.task.recipe.rules)


@contextmanager
def restored(
    run: RunFolder,
    config: DictConfig,
    own_keys: OwnKeys,
    checkpoint: str | None,
    splits: list[str],
    place: tuple[int, int] = (0, 1),
) -> Iterator[Restored]:
    """Yield the whole task at a checkpoint, in this one process. `config` may override the run's.

    `splits` names the datasets that must still be the run's. `place` has the local rank and the number of processes,
    which choose the GPU.
    """
    state = read_whole_checkpoint(run, checkpoint)
    recorded_sizes = run.status().sizes
    # After an override, tensors that no step has changed keep the values that the new config gives them. With
    # `init_from` they are loaded instead, because the constructor may have copied them from those weights.
    follow_config = as_written(config)["init_from"] is None and as_stored(config) != run.config()
    has_same_data = _data_of(config) == _data_of(OmegaConf.create(run.whole_config(state["progress"]["launch"] or 1)))
    rules = run.status().rules
    with _surroundings_of(run, config) as config, ExitStack() as stack:
        require_resolvers(config, NEEDED_BY_TASK)
        config = checked(for_one_process(config), own_keys, processes=1)
        stack.enter_context(allowing(config.allow))
        device = set_up_torch(config, torch.get_num_threads(), *place)
        source = build_source(config)
        known_epochs = run.status().known_epochs if has_same_data else ""
        config, task, data, _ = build(
            config, device, source, None, lambda asked: recorded_sizes or asked, rules, known_epochs
        )
        stack.callback(data.close)
        if has_same_data and config.seed == run.config()["seed"]:
            _check_splits(data, state, splits)
        state["ranks"] = [[]]  # Use rank 0's state.
        if config.ema is None:  # The override `ema=null` asks for the raw weights.
            state["task"].pop("ema", None)
        TaskState(task).load_state_dict(state, follow_config)
        yield Restored(state["progress"]["step"], config, task, data, source)


@contextmanager
def with_weights(task: Task, address: str | None, skip: list[str]) -> Iterator[None]:
    """Within the block, evaluations use the model's weights from a file, if one is named."""
    if address is None:
        yield
        return
    task.ema = None
    with task.learner.evaluation_weights(), open_weights(address) as weights:  # A schedule-free optimizer has its own.
        load_initial_weights(task.model, weights, skip)
        yield


def evaluate_splits(stored: Restored, splits: list[str]) -> dict[str, Evaluation]:
    """Evaluate every dataset of these splits. The keys are the prefixes of their metrics, such as `val/`."""
    evaluations = {}
    for name in splits:
        # `data.train` yields training batches, so that dataset is batched again for evaluation.
        split = stored.batches_of(stored.source.train, name) if name == "train" else getattr(stored.data, name)
        for prefix, batches in sets_of(split).items():
            evaluations[f"{name}/{prefix}"] = evaluate_set(stored.task, batches) or Evaluation({}, None)
            batches.close()
    return evaluations


def _data_of(config: DictConfig) -> Any:
    """Return the section `data`, with the values of the keys that it refers to where those can be resolved."""
    written = flatten({"data": as_written(config)["data"]})
    return written, [str(OmegaConf.select(config, key, throw_on_resolution_failure=False)) for key in written]


def _check_splits(data: Data, state: CheckpointState, names: list[str]) -> None:
    """Report a split among these that is not the one that the run had, since the model may have trained on it."""
    changed = changed_splits(state["splits"], describe_splits(data), data)
    changed = [name for name in changed if is_within(name.removeprefix("data."), names)]
    if changed:
        report(data_changed(changed, state["progress"]["step"]))


def read_whole_checkpoint(run: RunFolder, which: str | int | None) -> CheckpointState:
    """Return a checkpoint's whole state, still encoded. For a run at a URL, download that checkpoint first."""

    def read(path: Path) -> CheckpointState:
        fetch_checkpoint(run, path)
        return read_checked(path)

    return read_checkpoint(run, which, read)


def read_checkpoint(run: RunFolder, which: str | int | None, read: Callable[[Path], T]) -> T:
    """Call `read` on a checkpoint's path. If a live run prunes it meanwhile, look `best` or `latest` up again."""
    for _ in range(READ_ATTEMPTS):
        path = run.checkpoint(which)
        try:
            content = read(path)
        except (Damaged, OSError, RuntimeError):
            if path.exists():
                raise
            continue
        if path.exists():  # Otherwise `read` may have mistaken a pruned file for one that the checkpoint never had.
            return content
    raise Mistake(f"{run.path} prunes its checkpoints faster than they can be read; raise checkpoint.keep, or wait.")


def read_checked(checkpoint: Path) -> CheckpointState:
    """Verify the checksums of a local checkpoint, and return its state."""
    check_files(checkpoint)
    return read_state(checkpoint)


@contextmanager
def _surroundings_of(run: RunFolder, config: DictConfig) -> Iterator[DictConfig]:
    """Restore a run's import paths, resolvers and `hydra.job.chdir`. Yield the config with its folders filled in."""
    status = run.status()
    add_import_paths([str(Path.cwd()), *status.import_paths])
    setup_globals()  # This registers Hydra's own resolvers.
    import_resolvers(config)
    folders = {WORKING_FOLDER: str(recorded_working_folder(status)), RUN_FOLDER: str(run.path)}
    with ExitStack() as stack:
        stack.enter_context(targets_as_user_code(as_written(config)))
        stack.enter_context(new_rngs_seeded())
        if status.chdir:
            stack.enter_context(chdir(run.path))
        yield with_pins(config, folders)


def recorded_working_folder(status: Status) -> Path:
    """Return the folder from which a run was launched or, if that is gone, the current one."""
    recorded = Path(status.cwd).absolute()
    if recorded.is_dir():
        return recorded
    return Path.cwd()


def add_import_paths(paths: list[str]) -> None:
    """Let `_target_`s name modules in these folders. The folders go last in `sys.path`, so they shadow nothing."""
    sys.path += [path for path in paths if path not in sys.path]
