"""Checks that an IterableDataset repeats, and that the ranks' shards do not overlap, as far as its first samples show.

The usual cause of an overlap is a list of files that is shuffled with a global RNG before each rank takes its share.
That is right if all ranks have the same seed, but here each rank has its own. If the files are large, the ranks' first
samples rarely coincide. So each rank also starts the pass under many seeds, and no two may ever start at one place.
"""

import logging
import time
from collections import Counter
from collections.abc import Iterator
from itertools import chain, combinations
from typing import Any, NamedTuple

from scaffold.base.findings import Finding
from scaffold.building.data import Data
from scaffold.checks.base import Check
from scaffold.distributed.collectives import all_gather_object, rank
from scaffold.loading.streams import not_repeatable
from scaffold.loading.summaries import Summary, differing_fields
from scaffold.state.objects import Kind
from scaffold.state.walk import walk

log = logging.getLogger(__name__)
FIRST_SAMPLES = 256
MAX_STARTS = 64
SAMPLES_PER_START = 8
MAX_SECONDS = 5
REMEDY = "Before each rank takes its share, shuffle only with an RNG that is the same on all, as random.Random(epoch)."


class _Probe(NamedTuple):
    """Hashes of the samples with which one rank's shard begins."""

    first_samples: set[str]
    starts: set[tuple[str, ...]]  # the first few samples under each of several global seeds

    def overlaps(self, other: "_Probe") -> bool:
        shared = self.first_samples & other.first_samples
        return len(shared) > max(len(self.first_samples) / 50, 1) or bool(self.starts & other.starts)


class StreamCheck(Check):
    """Finds an IterableDataset that differs between two reads, or that gives two ranks some of the same samples."""

    def __init__(self, data: Data) -> None:
        self.data = data

    def before_first_batch(self, steps_done: int) -> Iterator[Finding]:
        for stream in self.data.streams():
            reads_by_rank = all_gather_object(_read_twice(stream))
            if any(_differ(first, second) for first, second in reads_by_rank):
                yield not_repeatable(stream.name)
            elif not stream.shared:
                yield from _check_shards(stream)
            elif any(_differ(reads_by_rank[0][0], first) for first, _ in reads_by_rank):
                yield Finding(
                    "data_differs_between_ranks",
                    f"{stream.name} gives each rank other samples, but the data's `sharded` is False, so each rank "
                    "would drop most of its own. Set `sharded = True`.",
                )


def _read_twice(stream: Any) -> list[list[Summary]]:
    """Summarize the first samples in two new processes. Both lists are empty if the stream cannot be read so."""
    for node in walk(stream.dataset):
        # Reading from an open file or a queue in another process would take the samples away from this one.
        if node.kind is Kind.HANDLE and not isinstance(node.value, logging.Logger):
            return [[], []]
    reads = []
    try:
        for _ in range(2):
            with stream.copy_in_workers() as copy:
                reads.append(list(chain.from_iterable(copy.call_all("summarize_first", SAMPLES_PER_START))))
    except Exception as error:
        log.debug("%s could not be read twice: %r", stream.name, error)
        return [[], []]
    return reads


def _differ(first: list[Summary], second: list[Summary]) -> bool:
    return any(map(differing_fields, first, second))


def _check_shards(stream: Any) -> Iterator[Finding]:
    probe = _Probe(set(), set())
    try:
        with stream.copy_in_workers() as copy:
            probe = _Probe(_distinct_first_samples(copy), _possible_starts(copy))
    except Exception as error:  # Not every IterableDataset can be read in another process.
        log.debug("The shards of %s could not be compared: %r", stream.name, error)
    probes = all_gather_object(probe)
    for first, second in combinations(range(len(probes)), 2):
        if probes[first].overlaps(probes[second]):
            cause = f"The shards of {stream.name} overlap: ranks {first} and {second} get some of the same samples."
            yield Finding("shards_overlap", f"{cause} {REMEDY}")
            return
    if probe.starts:
        log.info(
            "The order of %s depends on a global generator, and each rank has its own seed. %s", stream.name, REMEDY
        )


def _distinct_first_samples(stream: Any) -> set[str]:
    """Return the samples that occur once, or none if many repeat, since those would also repeat between the ranks."""
    counts: Counter[str] = Counter()
    for samples in stream.call_all("peek", FIRST_SAMPLES, rank()):
        counts.update(samples)
    if len(counts) <= 0.9 * counts.total():
        return set()
    return {sample for sample, count in counts.items() if count == 1}


def _possible_starts(stream: Any) -> set[tuple[str, ...]]:
    """Return the ways in which a pass can start, or none unless that depends on the global seed and nothing else."""

    def start_under(seed: int) -> list[list[str]]:
        return stream.call_all("peek", SAMPLES_PER_START, seed)

    deadline = time.monotonic() + MAX_SECONDS
    first = start_under(0)
    is_repeatable = start_under(0) == first
    trials = [first, start_under(1), start_under(2), start_under(3)]
    if not is_repeatable or all(trial == first for trial in trials):
        return set()
    while len(trials) < MAX_STARTS and time.monotonic() < deadline:
        trials.append(start_under(len(trials)))
    starts = set()
    for samples_by_reader in trials:
        for samples in samples_by_reader:
            if len(set(samples)) == SAMPLES_PER_START:
                starts.add(tuple(samples))
    return starts
