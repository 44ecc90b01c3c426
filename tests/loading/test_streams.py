"""IterableDatasets: workers, ranks and resumes."""

import json
import signal
from contextlib import closing
from itertools import chain, islice

import pytest
from torch.utils.data import IterableDataset, default_collate, get_worker_info

from scaffold.distributed import rank, world_size
from scaffold.errors import Mistake
from scaffold.state.hashing import hash_of
from scaffold.training import EvalBatches, TrainBatches
from tests.harness import assert_same_run, bits, on_ranks, status, until, verified, weights

FILES = range(24), range(100, 196), range(200, 248)


class Numbers(IterableDataset):
    """Yields what the function `numbers` returns in the process that reads."""

    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        return iter(self.numbers())


class StatefulNumbers(Numbers):
    taken = 0

    def __iter__(self):
        for number in self.numbers()[self.taken :]:
            self.taken += 1
            yield number

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.taken = state["taken"]


def hundred():
    return range(100)


def own_files():
    worker = get_worker_info()
    return list(chain(*FILES[worker.id :: worker.num_workers]))


def own_shard():
    return range(rank(), 100, world_size())


def numbers_in(micros):
    return [number for micro in micros for number in micro.data.tolist()]


def read(batches, state=None, done=0, stop=20, **load_options):
    """Return the samples of each step after `done` up to `stop`, and the state after those."""
    with closing(batches):
        if state:
            batches.load_state_dict(state, done, **load_options)
        steps = [numbers_in(batch.micros) for _, batch in islice(batches.after(done), stop - done)]
        return steps, batches.state_dict(stop)


@pytest.mark.parametrize("kind", [Numbers, StatefulNumbers])
def test_a_stream_that_ignores_workers_has_one_order_with_any_number(kind):
    first, state = read(TrainBatches(kind(hundred), 24, 20, workers=2), stop=7)
    rest, last_state = read(TrainBatches(kind(hundred), 24, 20), state, done=7)
    assert list(chain(*first, *rest)) == [number % 100 for number in range(480)]
    assert state["stream"]["ranks"][0]["identity"] == last_state["stream"]["ranks"][0]["identity"] == hash_of(23)


@pytest.mark.parametrize(("kind", "workers"), [(Numbers, 2), (StatefulNumbers, 4)])
def test_a_stream_that_splits_by_worker_gives_each_sample_once_an_epoch(kind, workers):
    whole, _ = read(TrainBatches(kind(own_files), 24, 20, workers=workers))
    samples = list(chain(*whole))
    assert sorted(samples[:168]) == sorted(samples[168:336]) == list(chain(*FILES))
    _, state = read(TrainBatches(kind(own_files), 24, 20, workers=workers), stop=9)
    assert read(TrainBatches(kind(own_files), 24, 20, workers=1), state, done=9)[0] == whole[9:]


@pytest.mark.parametrize(
    ("kind", "numbers", "workers"),
    [(Numbers, hundred, 0), (StatefulNumbers, hundred, 1), (Numbers, own_files, 2), (StatefulNumbers, own_files, 2)],
)
def test_stages_change_the_size_at_their_steps_and_lose_no_sample_through_a_resume(kind, numbers, workers):
    def batches():
        return TrainBatches(kind(numbers), 24, 20, workers=workers, stages=[(4, 10), (9, 30)])

    first, state = read(batches(), stop=3)
    second, state = read(batches(), state, done=3, stop=6)
    steps = first + second + read(batches(), state, done=6)[0]
    assert steps == read(batches())[0]
    assert list(map(len, steps)) == [24] * 3 + [10] * 5 + [30] * 12
    for own in [hundred()] if numbers is hundred else [[*FILES[0], *FILES[2]], FILES[1]]:
        found = [number for number in chain(*steps) if number in own]
        assert found == [own[index % len(own)] for index in range(len(found))]


@pytest.mark.parametrize("kind", [Numbers, StatefulNumbers])
def test_after_a_change_of_config_the_same_stream_continues_and_another_is_read_from_its_start(kind):
    _, state = read(TrainBatches(kind(hundred), 4, 20), stop=3)
    same, state = read(TrainBatches(kind(hundred), 4, 20), state, done=3, stop=4, data_changed=True)
    other = kind(lambda: range(500, 600))
    first, state = read(TrainBatches(other, 4, 20), state, done=4, stop=5, data_changed=True)
    second, _ = read(TrainBatches(kind(other.numbers), 4, 20), state, done=5, stop=6)
    assert same + first + second == [[12, 13, 14, 15], [500, 501, 502, 503], [504, 505, 506, 507]]


def needs_sharded(function, *arguments, **options):
    with pytest.raises(Mistake, match=r"needs `sharded`.*sharded = False.*sharded = True"):
        function(*arguments, **options)
    return True


def read_on_two_ranks(state_of_one_process):
    def train(numbers, sharded=None):
        return TrainBatches(StatefulNumbers(numbers), 4, 20, sharded=sharded)

    def evaluated(numbers, **options):
        return numbers_in(EvalBatches(Numbers(numbers), 25, **options))

    by_split = {"train": True, "val": False, "val/own": True}
    found = {}
    found["shared"], shared_state = read(train(hundred, False), stop=2)
    found["sharded"], sharded_state = read(train(own_shard, by_split), stop=2)
    found["shared"] += read(train(hundred), shared_state, done=2, stop=3, saved_processes=2)[0]
    found["sharded"] += read(train(own_shard), sharded_state, done=2, stop=3, saved_processes=2)[0]
    found["val/all"] = evaluated(hundred, sharded=by_split, split="val/all")
    found["val/own"] = evaluated(own_shard, sharded=by_split, split="val/own")
    another = train(lambda: range(500, 600))
    found["errors"] = [
        needs_sharded(read, train(hundred)),
        needs_sharded(EvalBatches, Numbers(hundred), 4),
        needs_sharded(EvalBatches, Numbers(hundred), 4, sharded=by_split, split="test"),
        needs_sharded(read, train(own_shard), state_of_one_process, done=2),
        needs_sharded(read, another, shared_state, done=2, saved_processes=2, data_changed=True),
    ]
    return found


def test_on_several_ranks_a_stream_is_read_as_sharded_or_its_checkpoint_says_and_never_by_a_guess():
    _, state = read(TrainBatches(StatefulNumbers(own_shard), 4, 20), stop=2)
    first, second = on_ranks(2, read_on_two_ranks, state)
    assert (first["shared"], second["shared"]) == ([[0, 1], [4, 5], [8, 9]], [[2, 3], [6, 7], [10, 11]])
    assert (first["sharded"], second["sharded"]) == ([[0, 2], [4, 6], [8, 10]], [[1, 3], [5, 7], [9, 11]])
    assert (first["val/all"], second["val/all"]) == ([*range(25), *range(50, 75)], [*range(25, 50), *range(75, 100)])
    assert (first["val/own"], second["val/own"]) == (list(range(0, 100, 2)), list(range(1, 100, 2)))
    assert first["errors"] == second["errors"] == [True] * 5


@pytest.mark.parametrize("sharded", ["yes", {"train": "yes"}])
def test_sharded_must_be_a_boolean(sharded):
    with pytest.raises(Mistake, match="sharded must be true, false or null"):
        TrainBatches(range(5), 1, 1, sharded=sharded)


@pytest.mark.slow
def test_a_test_stream_without_sharded_stops_the_run_before_its_first_step(seen):
    assert seen("only_test_streams", "distributed.nproc=2", expect=2) == {}
    assert "data.test is an IterableDataset, so on 2 processes the data object needs `sharded`" in seen.output


@pytest.mark.slow
def test_a_run_continues_once_sharded_is_set_and_its_checkpoint_stands_in_for_the_training_stream(lab, seen):
    args = "declared", "distributed.nproc=2", "steps=6"
    only_val, both = '{"val": false}', '{"train": true, "val": false}'
    assert seen(*args, SHARDED=only_val, expect=2) == {}
    assert "data.train is an IterableDataset" in seen.output
    assert lab.runs() == []
    seen(*args, "stop_at=3", SHARDED=both, expect=75)
    steps = seen(*args, SHARDED=only_val)
    assert sorted(chain(*steps.values())) == list(range(6 * 24))
    assert (status(lab["a"])["best"]["val/count"], verified(lab["a"])[-1]) == (31, True)


@pytest.mark.slow
def test_a_stream_that_splits_by_worker_resumes_on_other_numbers_of_ranks_and_workers(lab, seen):
    args = "files_by_worker", "batch.workers=2", "determinism=exact", "batch.micro=6"
    whole = seen(*args, name="whole", STATEFUL="1")
    assert (status(lab["whole"])["best"]["val/count"], status(lab["whole"])["best"]["val/distinct"]) == (168, 168)
    seen(*args, "stop_at=9", "distributed.nproc=2", STATEFUL="1", expect=75)
    assert seen(*args, "batch.workers=1", STATEFUL="1") == whole
    assert "workers that it began with" in seen.output
    assert bits(weights(lab["a"])) == bits(weights(lab["whole"]))
    assert verified(lab["a"]) == [None, True]


@pytest.mark.slow
def test_a_resume_with_another_stream_says_so_and_reads_it_from_its_start(lab, seen):
    seen("whole_stream", "batch.workers=2", "stop_at=7", expect=75)
    assert "so one worker reads it" in seen.output
    output = lab.resume("a", "data.note=other_stream", "stop_at=9", SEEN="a.seen", expect=75).output
    assert "taken for another stream and read from its start" in output
    numbers = list(chain(*seen("other_stream").values()))
    assert numbers == [number % 100 for number in range(7 * 24)] + [500 + number % 100 for number in range(13 * 24)]


@pytest.mark.slow
def test_a_stop_signal_ends_a_replay(lab, seen):
    seen("whole_stream", "steps=200", "every={eval:null,save:null}", "stop_at=199", expect=75)
    replaying = lab.start("resume=outputs/a", preset=(), PAUSE=0.02)  # The whole replay would take 95 seconds.
    until(lambda: "Continuing" in replaying.output)
    replaying.send(signal.SIGTERM)
    assert "Stopped after step 199" in replaying.wait(143, timeout=30).output


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_a_hugging_face_stream_continues_from_its_state(workers):
    datasets = pytest.importorskip("datasets")

    def batches():
        rows = datasets.Dataset.from_dict({"n": range(24)}).to_iterable_dataset(2)
        return TrainBatches(rows, 4, 20, workers=workers, collate_fn=lambda rows: default_collate(rows)["n"])

    whole, _ = read(batches())  # From its second pass on, the stream reorders its shards.
    _, state = read(batches(), stop=8)
    assert read(batches(), state, done=8)[0] == whole[8:]
    assert sorted(chain(*whole[:12])) == sorted([*range(24)] * 2)


@pytest.mark.slow
def test_a_shuffled_hugging_face_stream_with_workers_is_killed_and_resumes_exactly(lab):
    pytest.importorskip("datasets")
    args = "task._target_=datasets_in_use.Listing", "data._target_=streamed.shuffled", "batch.workers=2"
    args += "steps=300", "every={log:7,eval:100,save:13}", "batch.size=20"
    lab.train("name=whole", *args, SEEN="whole.seen")
    killed = lab.start("name=a", *args)
    until(lambda: list(lab["a"].glob("checkpoints/step_00000026/next_step.json")), explain=lambda: killed.output)
    killed.send(signal.SIGKILL, group=True)
    killed.wait(-9)
    lab.train("name=a", *args)
    assert_same_run(lab["a"], lab["whole"], unverified=[2])
    first_epoch = (lab.path / "whole.seen").read_text().splitlines()[:10]
    assert sorted(chain.from_iterable(json.loads(line.split(" ", 2)[2]) for line in first_epoch)) == list(range(200))
    assert status(lab["a"])["best"]["val/distinct"] == status(lab["a"])["best"]["val/count"] == 200
