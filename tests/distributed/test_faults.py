"""Whatever happens to one rank happens to all, promptly."""

import signal

import pytest

from tests.harness import LAB, SCRIPTS, Process, assert_same_run, processes_in, status, until

RANKS = "distributed.nproc=2"


@pytest.mark.slow
@pytest.mark.parametrize("trip", ["SIGTERM@10:eval#1", "group-SIGINT@2#0"])
def test_a_signal_to_one_rank_makes_all_save_the_same_step(lab, reference, trip):
    number = getattr(signal, trip.removeprefix("group-").split("@")[0])
    output = lab.train("name=a", RANKS, "batch.workers=1", TRIP=trip, expect=128 + number).output
    assert (output.count("To continue"), status(lab["a"])["status"]) == (1, "interrupted")
    assert processes_in(lab.path) == []
    lab.train("name=a", RANKS)
    assert_same_run(lab["a"], reference(RANKS), unverified=[2] if "eval" in trip else [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "trip", "cause"),
    [
        ("ddp", "raise@7#1", "KeyError: 'tripped'"),
        ("fsdp", "raise@10:eval#0", "KeyError: 'tripped'"),
        ("fsdp", "nan@7#1", "train/loss is not finite at step 7."),
        ("ddp", "SIGKILL@7#1", "The training process died of SIGKILL."),
    ],
)
def test_a_fault_on_one_rank_ends_all_with_its_cause(lab, trip, cause, strategy):
    output = lab.start("name=a", RANKS, f"distributed={strategy}", TRIP=trip).wait(1, timeout=40).output
    if "nan" in trip:
        cause += f" To find the sample and the module, run: scaffold replay {lab['a']} --step 7"
    assert output.rstrip().endswith(cause)
    assert (status(lab["a"])["status"], status(lab["a"])["error"]) == ("failed", cause)
    assert cause in (lab["a"] / "train.log").read_text()
    assert processes_in(lab.path) == []
    if trip == "raise@7#1":
        assert "Rank 1 failed first" in output
        assert cause in (lab["a"] / "train.rank1.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_write_error_ends_all_ranks(lab, strategy):
    lab.train("name=a", RANKS, f"distributed={strategy}", "stop_at=6", expect=75)
    (lab["a"] / "checkpoints/.writing_00000008").touch()
    assert "Could not save step 8" in lab.resume("a", expect=1).output


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["distributed=ddp", "distributed=fsdp distributed.shard_size=1"])
def test_a_stuck_rank_ends_the_job_after_the_timeout(lab, layout):
    output = (
        lab.start("name=a", RANKS, *layout.split(), "distributed.timeout=3", TRIP="hang@7#1").wait(1, timeout=40).output
    )
    assert "Rank 1 did not end by itself" in output
    assert processes_in(lab.path) == []


def test_no_rank_or_worker_outlives_a_killed_launcher(lab):
    launcher = lab.start(RANKS, "batch.workers=1", TRIP="hang@7#1")
    until((lab.path / "hanging1").exists)
    assert len(processes_in(lab.path)) > 3
    launcher.send(signal.SIGKILL)
    until(lambda: not processes_in(lab.path), timeout=10)


@pytest.mark.parametrize("children", ["batch.workers=1", RANKS])
def test_a_child_whose_parent_is_killed_before_it_has_started_ends_too(lab, children):
    Process(SCRIPTS / "killed_as_it_forks.py", *LAB, children, cwd=lab.path).wait(-signal.SIGKILL)
    until(lambda: not processes_in(lab.path), timeout=10)


def test_a_sharded_checkpoint_is_not_committed_while_a_slow_rank_still_works_in_it(lab):
    Process(SCRIPTS / "slow_disk.py", *LAB, "name=a", "steps=2", RANKS, "distributed=fsdp", cwd=lab.path).wait()
    assert status(lab["a"])["status"] == "finished"
