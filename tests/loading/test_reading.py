"""Datasets that open files late, lose samples, or are streams."""

import json
import signal
from itertools import chain

import pytest
import torch

from tests.harness import assert_same_run, bits, logged, status, until, verified, weights
from tests.lab.parts import Net

CALM = "model.dropout=0", "optimizer=sgd", "steps=4", "every.log=1", "batch.micro=6"


def flat(steps):
    return list(chain.from_iterable(steps.values()))


def test_with_workers_this_process_never_reads_a_sample(seen):
    assert len(seen("opens_late", "batch.workers=2")) == 20


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        "threads=1",
        "distributed.nproc=2",
        "distributed.nproc=2 distributed=fsdp",
        "distributed.nproc=3 determinism=exact",
    ],
)
def test_samples_that_are_none_are_left_out_and_counted(lab, seen, layout):
    steps = seen("corrupt", *CALM, *layout.split())
    assert {step: len(numbers) for step, numbers in steps.items()} == {1: 17, 2: 12, 4: 24}
    values = {(step, name): value for step, name, value in logged(lab["a"])}
    assert [values.get((step, "train/skipped_samples")) for step in (1, 2, 3, 4)] == [7, 12, 24, None]
    assert values[1, "train/n"] == values[4, "val/n"] == pytest.approx(sum(steps[1]) / 17)
    assert (values[4, "val/count"], values[4, "val/skipped_samples"]) == (17, 13)

    seen("corrupt", *CALM, "optimizer.lr=0", name="initial")
    model = Net(16, 3, 0, False, False)
    model.load_state_dict(weights(lab["initial"]))
    optimizer = torch.optim.SGD(model.parameters(), lr=0, momentum=0.9)
    for step, numbers in steps.items():
        x = torch.stack([torch.randn(8, generator=torch.Generator().manual_seed(number)) for number in numbers])
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), x[:, :3].argmax(1)).backward()
        optimizer.param_groups[0]["lr"] = values[step, "train/lr"]
        optimizer.step()
    torch.testing.assert_close(weights(lab["a"]), model.state_dict())


@pytest.mark.parametrize("stateful", ["", "1"])
@pytest.mark.slow
def test_a_stream_that_ignores_workers_has_one_order_with_any_number(lab, seen, stateful):
    whole = seen("whole_stream", name="whole", STATEFUL=stateful)
    assert flat(whole) == [number % 100 for number in range(480)]
    seen("whole_stream", "batch.workers=3", "stop_at=7", STATEFUL=stateful, expect=75)
    assert "so one worker reads it" in seen.output
    assert seen("whole_stream", STATEFUL=stateful) == whole
    assert_same_run(lab["a"], lab["whole"])


@pytest.mark.parametrize("stateful", ["", "1"])
@pytest.mark.parametrize("workers", [2, 4])
@pytest.mark.slow
def test_a_stream_that_splits_by_worker_gives_each_sample_once_an_epoch(lab, seen, stateful, workers):
    args = "files_by_worker", f"batch.workers={workers}", "determinism=exact", "batch.micro=6"
    whole = seen(*args, name="whole", STATEFUL=stateful)
    everything = [*range(24), *range(100, 196), *range(200, 248)]
    assert sorted(flat(whole)[:168]) == sorted(flat(whole)[168:336]) == everything
    assert (status(lab["whole"])["best"]["val/count"], status(lab["whole"])["best"]["val/distinct"]) == (168, 168)
    seen(*args, "stop_at=9", "distributed.nproc=2", STATEFUL=stateful, expect=75)
    assert seen(*args, "batch.workers=1", STATEFUL=stateful) == whole
    assert "workers that it began with" in seen.output
    assert bits(weights(lab["a"])) == bits(weights(lab["whole"]))
    assert verified(lab["a"]) == [None, True]


@pytest.mark.parametrize(
    ("data", "count", "told"),
    [
        ("shards_that_start_alike", 100, "its own samples"),
        ("declared_shards", 640, ""),
        ("objects", 100, "the same on all ranks"),
    ],
)
@pytest.mark.slow
def test_whether_a_stream_shards_itself_is_decided_and_told(lab, seen, data, count, told):
    steps = seen(data, "distributed.nproc=2", "steps=4")
    assert status(lab["a"])["best"]["val/count"] == count
    assert told in seen.output
    assert (len(set(steps[1])) == 24) == (data == "objects")


def test_shards_that_differ_only_late_are_never_halved_in_silence(seen):
    seen("shards_that_differ_late", "distributed.nproc=2", expect=1)
    assert "data.val began alike on all ranks, so it was dealt out, but it now differs" in seen.output


@pytest.mark.parametrize("stateful", ["", "1"])
@pytest.mark.slow
def test_another_stream_is_read_from_its_start_and_the_same_one_from_its_place(lab, seen, stateful):
    seen("whole_stream", "stop_at=3", STATEFUL=stateful, expect=75)
    lab.resume("a", "data.noise=0.5", "stop_at=7", SEEN="a.seen", STATEFUL=stateful, expect=75)
    output = lab.resume("a", "data.note=other_stream", "stop_at=9", SEEN="a.seen", STATEFUL=stateful, expect=75).output
    assert "taken for another stream and read from its start" in output
    numbers = flat(seen("other_stream", "data.noise=0.5", STATEFUL=stateful))
    assert numbers == [number % 100 for number in range(7 * 24)] + [500 + number % 100 for number in range(13 * 24)]


@pytest.mark.slow
def test_a_replay_heeds_a_stop_signal(lab, seen):
    seen("whole_stream", "steps=400", "every={eval:null,save:null}", "stop_at=399", expect=75)
    replaying = lab.start("resume=outputs/a", preset=(), PAUSE=0.02)  # The whole replay would take three minutes.
    until(lambda: "Continuing" in replaying.output)
    replaying.send(signal.SIGTERM)
    assert "Stopped after step 399" in replaying.wait(143, timeout=30).output


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_hugging_face_stream_with_workers_is_killed_and_resumes_exactly(lab, seen, shuffle):
    pytest.importorskip("datasets")
    args = (
        "task._target_=datasets_in_use.Listing",
        f"data._target_=streamed.{'shuffled' if shuffle else 'in_order'}",
        "batch.workers=2",
        "steps=300",
    )
    args += ("every={log:7,eval:100,save:13}",)
    lab.train("name=whole", *args, "batch.size=20", SEEN="whole.seen")
    killed = lab.start("name=a", *args, "batch.size=20")
    until(lambda: list(lab["a"].glob("checkpoints/step_00000026/next_step.json")), explain=lambda: killed.output)
    killed.send(signal.SIGKILL, group=True)
    killed.wait(-9)
    lab.train("name=a", *args, "batch.size=20")
    assert_same_run(lab["a"], lab["whole"], unverified=[2])
    first_epoch = (lab.path / "whole.seen").read_text().splitlines()[:10]
    assert sorted(chain.from_iterable(json.loads(line.split(" ", 2)[2]) for line in first_epoch)) == list(range(200))
    assert status(lab["a"])["best"]["val/distinct"] == status(lab["a"])["best"]["val/count"] == 200
