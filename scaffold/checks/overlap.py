"""Whether the ranks' shards of a stream overlap, as far as their first samples can show.

The usual cause is a file list that is shuffled with a global generator before each rank takes its share. With one seed
on all ranks that is right, but here each rank has its own. If the files are large, the first samples rarely meet. So
each rank also begins the pass under many seeds, and no two ranks may ever begin at the same place.
"""

import logging
import time
from collections import Counter
from contextlib import suppress
from itertools import combinations

from scaffold.distributed.collectives import all_gather_object, rank
from scaffold.loading.streams import Stream

log = logging.getLogger(__name__)
FIRST_SAMPLES = 256
OPENINGS = 64
SAMPLES_OF_AN_OPENING = 8
MOST_SECONDS = 5
REMEDY = (
    "Shuffle before taking a rank's share only with a generator that all ranks seed alike, as random.Random(epoch)."
)


def check_shards(stream: Stream) -> None:
    """Every rank must call it, once the stream is open."""
    if stream.shared:
        return
    found: tuple[set[str], set[tuple[str, ...]]] = set(), set()
    with suppress(Exception), stream.copy_in_workers() as clone:  # Not every stream can be read in another process.
        found = _distinct_first_samples(clone), _openings(clone)
    by_rank = all_gather_object(found)
    for (first, (samples, openings)), (second, (others, other_openings)) in combinations(enumerate(by_rank), 2):
        if len(samples & others) > max(len(samples) / 50, 1) or openings & other_openings:
            log.warning(
                "The shards of %s overlap: ranks %d and %d get some of the same samples. %s",
                stream.name,
                first,
                second,
                REMEDY,
            )
            return
    if found[1]:
        log.info(
            "The order of %s rests on the global generators, which each rank seeds otherwise. %s", stream.name, REMEDY
        )


def _distinct_first_samples(stream: Stream) -> set[str]:
    """None, if many of them repeat, since they would then repeat between the ranks too."""
    counts = Counter(sample for samples in stream.call_all("peek", FIRST_SAMPLES, rank()) for sample in samples)
    return {sample for sample, count in counts.items() if count == 1} if len(counts) > 0.9 * counts.total() else set()


def _openings(stream: Stream) -> set[tuple[str, ...]]:
    """How a pass can begin. None, unless that rests on the global seed and on nothing else."""
    began = time.monotonic()
    first, again, *others = (stream.call_all("peek", SAMPLES_OF_AN_OPENING, seed) for seed in (0, 0, 1, 2, 3))
    if first != again or all(other == first for other in others):
        return set()
    openings = [first, *others]
    while len(openings) < OPENINGS and time.monotonic() - began < MOST_SECONDS:
        openings.append(stream.call_all("peek", SAMPLES_OF_AN_OPENING, len(openings)))
    return {
        tuple(samples) for by_reader in openings for samples in by_reader if len(set(samples)) == SAMPLES_OF_AN_OPENING
    }
