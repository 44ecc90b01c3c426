"""Implements `scaffold predict`, which runs `Task.predict` over a dataset.

Each process has the whole model, takes every n-th micro-batch, and appends its results to a file in a scratch folder
beside the output. The main process then merges those files. So the result is the same on any number of processes.
"""

import argparse
import itertools
import math
import pickle
import secrets
import shutil
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from scaffold.base.remote import local_path
from scaffold.base.signals import Signals, catch_stop_signals
from scaffold.building.stored import Restored
from scaffold.commands.columns import Columns, as_columns, write_columns
from scaffold.commands.ensembles import mean_of, stack_of
from scaffold.commands.settings import Settings
from scaffold.config.schema import DEFAULTS
from scaffold.distributed.rendezvous import RankInfo, external_world_size, local_ranks, rendezvous
from scaffold.errors import Mistake, comma_list
from scaffold.folder.download import fetch_checkpoint
from scaffold.folder.folder import RunFolder, open_run
from scaffold.launch.job_launcher import read_before_checks
from scaffold.launch.processes import prepare_to_fork, supervise
from scaffold.reports.opening import open_one_run
from scaffold.reports.summary import Summary
from scaffold.runs.job import EXIT_BAD_INPUT, EXIT_FAILED, Outcome
from scaffold.training import EvalBatches
from scaffold.training.evaluation import Evaluator

TIMEOUT = DEFAULTS["distributed"]["timeout"]


def make_parser() -> argparse.ArgumentParser:
    """Return the parser of the command's arguments."""
    parser = argparse.ArgumentParser("scaffold predict", description=main.__doc__)
    parser.add_argument("words", nargs="+", metavar="FOLDER", help="runs or sweeps, and then any overrides")
    parser.add_argument("--split", required=True, metavar="NAME", help="a dataset of the data object, such as test")
    parser.add_argument("--out", required=True, metavar="FILE", help="a .csv or a .pt file")
    parser.add_argument("--combine", choices=("mean", "stack"), help="an ensemble, or one fold after the other")
    parser.add_argument("--checkpoint", help="best (the default), latest or a step")
    return parser


def main(arguments: list[str]) -> int:
    """Write a run's predictions for a dataset of its data object, one row for each sample and in order."""
    args = make_parser().parse_intermixed_args(arguments)
    overrides = [word for word in args.words[1:] if "=" in word and "://" not in word.partition("=")[0]]
    overrides = [word for word in overrides if not Path(word).is_dir()]
    addresses = [word for word in args.words if word not in overrides]
    out = local_path(args.out, "--out").absolute()
    if out.suffix.lower() not in (".csv", ".pt") or out.is_dir():
        raise Mistake(f"--out {args.out}: name a .csv or a .pt file.")

    with ExitStack() as stack:
        runs = _open_runs(addresses, args.checkpoint, bool(args.combine), stack)
        rank_info = None
        if external_world_size():
            rank_info, _store_server = rendezvous(TIMEOUT)
        scratch = _scratch_beside(out, rank_info, stack)
        signals = stack.enter_context(catch_stop_signals())
        predictions: dict[str, Any] = {}
        for number, (run, checkpoint) in enumerate(runs):
            work = _Work(run, checkpoint, overrides, args.split, scratch / str(number))
            outcome, processes = work.run_on_all_ranks(rank_info, signals)
            if outcome.code:
                print(outcome.message, file=sys.stderr)
                return outcome.code
            predictions[run.address] = work.results(processes)
        if rank_info is None or rank_info.rank == 0:
            combine = {"mean": mean_of, "stack": stack_of}.get(args.combine)
            write_columns(combine(predictions) if combine else predictions.popitem()[1], out)
            print(args.out)
    return 0


def _open_runs(
    addresses: list[str], checkpoint: str | None, combines: bool, stack: ExitStack
) -> list[tuple[RunFolder, str]]:
    """Return each run with the name of its checkpoint, which all processes then use, even if the run goes on."""
    if len(addresses) > 1 and not combines:
        raise Mistake("For several runs, add --combine mean or --combine stack.")
    runs: list[tuple[RunFolder, str | None]] = []
    for address in addresses:
        if not combines:
            runs.append(stack.enter_context(open_one_run(address, takes_best_fold=False)))
            continue
        location = stack.enter_context(open_run(address, "code", "launches"))
        if not RunFolder(location.path).holds_sweep():
            runs.append(RunFolder.with_checkpoint(location))
            continue
        jobs = Summary(location.path.absolute()).jobs_to_combine()
        unfinished = [job.folder.path.name for job in jobs if job.status != "finished"]
        if unfinished or not jobs:
            raise Mistake(f"{address} has not finished {comma_list(unfinished) or 'any job'}. Repeat its command.")
        runs += [(RunFolder(job.folder.path, location.download), None) for job in jobs]
    if len({run.address for run, _ in runs}) < len(runs):
        raise Mistake("A run is named twice. To average the checkpoints of one run, use `scaffold export --average`.")
    return [(run, run.checkpoint(checkpoint or in_path).name) for run, in_path in runs]


def _scratch_beside(out: Path, rank_info: RankInfo | None, stack: ExitStack) -> Path:
    """Make a folder on the output's disk, which has the room, and which the nodes of a torchrun must share."""
    name = f".{out.name}.{secrets.token_hex(4)}"
    if rank_info is not None:
        name = rank_info.store().compare_set("scratch", "", name).decode()
    scratch = out.with_name(name)
    scratch.mkdir(parents=True, exist_ok=True)
    if rank_info is None or rank_info.rank == 0:
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
    return scratch


@dataclass
class _Work:
    """The predictions of one run."""

    run: RunFolder
    checkpoint: str
    overrides: list[str]
    split: str
    prefix: Path  # of the processes' files

    def run_on_all_ranks(self, rank_info: RankInfo | None, signals: Signals) -> tuple[Outcome, int]:
        """Return the outcome, and the number of processes. That is 1 unless the command or torchrun asks for more."""
        settings = Settings.of(self.run, self.overrides)
        fetch_checkpoint(self.run, self.run.checkpoint(self.checkpoint))
        processes = 1
        ranks: Any = [None]
        if rank_info is not None:
            processes, ranks = rank_info.world_size, [rank_info.for_job(self.prefix.name)]
        elif "distributed.nproc" in settings.typed_keys:
            processes = read_before_checks(settings.config, "distributed.nproc")
            ranks, _store_server = local_ranks(processes, TIMEOUT)
        prepare_to_fork()
        return supervise(self._in_child, ranks, stop_signal=lambda: signals.first), processes

    def results(self, processes: int) -> Iterator[Columns]:
        """Yield the micro-batches' predictions, in the order of the dataset."""
        for chunks in itertools.zip_longest(*map(self._read_part, range(processes))):
            yield from filter(None, chunks)

    def _read_part(self, rank: int) -> Iterator[Columns]:
        with self.prefix.with_suffix(f".{rank}").open("rb") as file:
            while file.peek(1):
                yield pickle.load(file)

    def _in_child(self, rank_info: RankInfo | None, signals: Signals) -> Outcome:
        rank, local_rank, processes = 0, 0, 1
        if rank_info is not None:
            rank, local_rank, processes = rank_info.rank, rank_info.local_rank, rank_info.world_size
            torch.set_num_threads(max(torch.get_num_threads() // processes, 1))
        try:
            settings = Settings.of(self.run, [*self.overrides, "distributed.nproc=1"])
            with settings.restored(self.checkpoint, [self.split.replace("/", ".")], (local_rank, processes)) as stored:
                self._write_part(stored, rank, processes, signals)
        except Mistake as error:
            return Outcome(EXIT_BAD_INPUT, message=str(error).replace(str(self.run.path), self.run.address))
        except Exception:
            return Outcome(EXIT_FAILED, message=traceback.format_exc().rstrip())
        return Outcome(128 + signals.first, message="Stopped, and nothing is written.") if signals.first else Outcome()

    def _write_part(self, stored: Restored, rank: int, processes: int, signals: Signals) -> None:
        batches = self._batches(stored)
        evaluator = Evaluator(stored.task, batches)
        total = None if batches.stream else math.ceil(len(batches.dataset) / batches.size / processes)
        seconds = 0.1 if sys.stderr.isatty() else 30
        bar = tqdm(desc=self.run.path.name, total=total, unit="batch", mininterval=seconds, disable=rank > 0)
        with bar, closing(batches), stored.task.evaluating(), self.prefix.with_suffix(f".{rank}").open("wb") as file:
            for micro in batches.share(rank, processes):
                if signals.first:
                    return
                if micro.skipped:
                    raise Mistake(
                        f"{batches.name} returns None for a sample after number {micro.start}, which would get no row. "
                        "Leave such samples out of the dataset, or return a placeholder."
                    )
                pickle.dump(as_columns(evaluator.predict(micro), micro.size), file)
                bar.update()
        if rank == 0 and not bar.n:
            raise Mistake(f"{batches.name} is empty.")

    def _batches(self, stored: Restored) -> EvalBatches:
        """Return the dataset in order and whole, whatever batch sampler or limit an evaluation has."""
        attribute, *keys = self.split.replace(".", "/").split("/")
        dataset = getattr(stored.source, attribute, None)
        for key in keys:
            dataset = dataset.get(key) if isinstance(dataset, Mapping) else None
        if dataset is None:
            kinds = (torch.utils.data.Dataset, type(stored.source.train))  # A plain list may be a dataset too.
            known = [name for name, value in vars(stored.source).items() if isinstance(value, kinds)]
            raise Mistake(f"The data has no dataset {self.split}. It has {comma_list(known)}.")
        batches = stored.batches_of(dataset, "/".join([attribute, *keys]))
        if not isinstance(batches, EvalBatches):
            names = [f"{self.split}/{key}" for key in dataset]
            raise Mistake(f"{self.split} has several datasets. Name one: {comma_list(names)}.")
        return replace(batches, batch_sampler=None)
