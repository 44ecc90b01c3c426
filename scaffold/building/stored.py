"""Using a stored run without continuing it. This runs the code that its config names."""

import re
import runpy
import sys
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, nullcontext, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch
from hydra.core.utils import setup_globals
from omegaconf import DictConfig, OmegaConf
from torch import nn

from scaffold.base.formats import read_record
from scaffold.base.imports import patched
from scaffold.building.build import build, build_model, build_task
from scaffold.building.data import build_source, build_split
from scaffold.building.device import set_up_torch
from scaffold.checkpoint.format import read_state, read_weights
from scaffold.config.changes import as_stored
from scaffold.config.check import OwnKeys, checked, for_one_process
from scaffold.config.resolve import RUN_FOLDER, WORKING_FOLDER, as_written, resolve_lengths, with_pins
from scaffold.errors import Mistake, comma_list
from scaffold.folder.checkpoints import Damaged, check_files
from scaffold.folder.folder import RunFolder, open_run
from scaffold.folder.status import Status
from scaffold.loading.plan import BatchPlan
from scaffold.seeding import generators_kept
from scaffold.state.encoding import decode
from scaffold.training.evaluation import Evaluation, evaluate_set, sets_of
from scaffold.training.task_state import TaskState, load_parts

T = TypeVar("T")


def load_model(
    folder: str | Path, checkpoint: str | int | None = None, ema: bool = True, part: str | None = None
) -> nn.Module:
    """A run's model on the CPU, in eval mode, with the weights of `best`, `latest` or a step.

    If the run keeps an EMA, these are the averaged weights, which are the ones it scored, unless `ema=False`.
    `part` names another module of the task instead, such as `"teacher"`, or one within it, such as `"model.encoder"`.
    There, `"model"` has the trained weights, and `"ema"` is the model with the averaged ones.
    """
    with open_run(folder, "code", "launches") as path:
        run, named = RunFolder.with_checkpoint(path)
        return load_part(run, named if checkpoint is None else checkpoint, ema, part)


def load_part(run: RunFolder, checkpoint: str | int | None, ema: bool, part: str | None) -> nn.Module:
    config = OmegaConf.create(run.whole_config())
    first = (part or "model").partition(".")[0]
    is_model = first == "model" or (first == "ema" and config.ema is not None)
    read = partial(read_weights, ema=first == "ema" or (ema and part is None)) if is_model else read_checked
    state = read_checkpoint(run, checkpoint, read)
    with surroundings_of(run, config) as config, generators_kept():
        _resolve_lengths_as_recorded(config, run.status())  # The arguments may count steps.
        if is_model:
            model = offline_if_possible(lambda: build_model(config, _source_if_needed(config, "model")))
            load_parts({"the model": model}, {"the model": decode(state)})
            modules = dict(model.named_modules(prefix=first, remove_duplicate=False))
        else:
            config = for_one_process(config)
            config.compile = False
            cpu = torch.device("cpu")
            task = offline_if_possible(lambda: build_task(config, cpu, _source_if_needed(config, "model", "task")))
            TaskState(task).load_state_dict(state | {"ranks": [[]]})
            parts = task.parts(nn.Module).items()
            modules = {name: each for top, module in parts for name, each in module.named_modules(None, top, False)}
    if (part or "model") not in modules:
        raise Mistake(
            f"The task has no module {part}. It has {comma_list(sorted(modules, key=lambda n: n.count('.')))}."
        )
    return modules[part or "model"].eval()


def _source_if_needed(config: DictConfig, *sections: str) -> Any:
    needs_data = any(OmegaConf.is_missing(config[section], name) for section in sections for name in config[section])
    return build_source(config) if needs_data else None


def _resolve_lengths_as_recorded(config: DictConfig, status: Status) -> None:
    plan = BatchPlan(status.sizes or [(1, config.batch.size)])
    config.steps = status.steps or config.steps
    if epoch_length := status.samples_per_epoch:
        resolve_lengths(config, lambda epochs, *_: plan.steps_to(epochs * epoch_length))


def score(
    run: RunFolder, config: DictConfig, own_keys: OwnKeys, checkpoint: str | None, splits: list[str]
) -> tuple[int, dict[str, Evaluation]]:
    """The step of a checkpoint, and its evaluation on each set of these splits, by a prefix such as `val/`."""
    state = read_checkpoint(run, checkpoint, read_checked)
    sizes = run.status().sizes
    follow_config = config.init_from is None and as_stored(config) != run.config()
    with surroundings_of(run, config) as config:
        config = checked(for_one_process(config), own_keys, processes=1)
        device = set_up_torch(config, torch.get_num_threads())
        source = offline_if_possible(lambda: build_source(config))
        task, data = offline_if_possible(lambda: build(config, device, source, None, lambda asked: sizes or asked))
        state["ranks"] = [[]]  # Rank 0's state is scored.
        if config.ema is None:  # `ema=null` asks for the raw weights.
            state["task"].pop("ema", None)
        TaskState(task).load_state_dict(state, follow_config)
        evaluations = {}
        for name in splits:
            split = build_split(source.train, name, source, config, device) if name == "train" else getattr(data, name)
            for prefix, batches in sets_of(split).items():
                evaluations[f"{name}/{prefix}"] = evaluate_set(task, batches) or Evaluation({}, None)
                batches.close()
    return state["progress"]["step"], evaluations


def read_checkpoint(run: RunFolder, which: str | int | None, read: Callable[[Path], T]) -> T:
    """What `read` makes of a checkpoint. If a live run prunes it meanwhile, `best` or `latest` is looked up again."""
    for _ in range(5):
        path = run.checkpoint(which)
        try:
            content = read(path)
        except (Damaged, OSError, RuntimeError):
            if path.exists():
                raise
        else:
            if path.exists():  # If not, a file that was gone may have been taken for one that never was.
                return content
    raise Mistake(f"{run.path} prunes its checkpoints faster than they can be read; raise checkpoint.keep, or wait.")


def read_checked(checkpoint: Path) -> dict[str, Any]:
    check_files(checkpoint)
    return read_state(checkpoint)


class _ReachedLaunch(BaseException):
    """The user's script has done all that it does before `launch`."""


@contextmanager
def surroundings_of(run: RunFolder, config: DictConfig) -> Iterator[DictConfig]:
    status = run.status()
    add_import_paths([str(Path.cwd()), *status.import_paths])
    setup_globals()
    if not all(map(OmegaConf.has_resolver, re.findall(r"\$\{\s*([\w.-]+)\s*:", str(as_written(config))))):
        _run_script_up_to_launch(run)
    folders = {WORKING_FOLDER: str(recorded_working_folder(status)), RUN_FOLDER: str(run.path)}
    with chdir(run.path) if status.chdir else nullcontext():
        yield with_pins(config, folders)


def recorded_working_folder(status: Status) -> Path:
    recorded = Path(status.cwd).absolute()
    return recorded if recorded.is_dir() else Path.cwd()


def add_import_paths(paths: list[str]) -> None:
    """Let `_target_`s name modules in these folders. They come last, so they shadow nothing."""
    sys.path += [path for path in paths if path not in sys.path]


class _Offline(int):
    """A true value that can be told from any other."""


def offline_if_possible(build: Callable[[], T]) -> T:
    """Call `build` with the Hugging Face cache alone, and again with the network only if that lacks a file."""
    with suppress(ImportError, OSError):
        constants = import_module("huggingface_hub.constants")
        imported = set(sys.modules)
        try:
            with patched(constants, "HF_HUB_OFFLINE", _Offline(True)):
                return build()
        finally:  # Libraries copy the flag as they are imported.
            for name in sys.modules.keys() - imported:
                names = getattr(sys.modules[name], "__dict__", {})
                for key in [key for key, value in names.items() if type(value) is _Offline]:
                    names[key] = constants.HF_HUB_OFFLINE
    return build()


def _run_script_up_to_launch(run: RunFolder) -> None:
    """The script that the run was launched with registers its own resolvers."""

    def stop(*_arguments: Any) -> NoReturn:
        raise _ReachedLaunch

    script = Path(read_record(run.path / run.status().latest_code / "source.json").get("script") or "")
    if script.is_file():
        add_import_paths([str(script.parent)])
        with (
            suppress(_ReachedLaunch),
            patched(import_module("scaffold.launch"), "launch", stop),
            patched(sys, "argv", [str(script)]),
        ):
            runpy.run_path(str(script), run_name="__main__")
