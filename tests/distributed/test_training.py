"""The same result on any number of processes."""

import json

import pytest
import torch

from scaffold.distributed import all_gather
from scaffold.training import TrainBatches
from tests.harness import assert_same_run, bits, logged, on_ranks, status, weights

CALM = "model.dropout=0", "data.noise=0"  # Random numbers follow the micro-batches, which follow the ranks.
FSDP = "distributed=fsdp", "distributed.nproc=2"


SEVERAL_MICROS = "model.batchnorm=true", "model.width=64", "batch.micro=4"


def test_resume_is_exact_on_two_ranks(resumes):
    resumes("distributed.nproc=2", *SEVERAL_MICROS, "steps=6", stops=[2])


@pytest.mark.slow
def test_resume_is_exact_on_three_ranks_and_one_process_evaluates_the_result_identically(lab, resumes):
    """From three ranks on, the order of an all-reduce's additions matters."""
    resumes("distributed.nproc=3", *SEVERAL_MICROS, "steps=10")
    evaluated = json.loads(lab.scaffold("eval", lab["a"], "--json").output)
    assert evaluated["val/loss"] == status(lab["a"])["best"]["val/loss"]


def samples_after_step_seven(state):
    batches = TrainBatches(range(100), 25, 12, micro=4)
    batches.load_state_dict(state, 7)
    return [all_gather(torch.cat([micro.data for micro in batch.micros])).tolist() for _, batch in batches.after(7)]


def test_another_number_of_ranks_repeats_and_skips_no_sample():
    alone = TrainBatches(range(100), 25, 12)
    expected = [batch.micros[0].data.tolist() for _, batch in alone.after()]
    assert on_ranks(3, samples_after_step_seven, alone.state_dict(7)) == [expected[7:]] * 3


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "samples", "ranks"), [("ddp", 101, 3), ("fsdp", 1, 2)])
def test_evaluation_counts_each_sample_once(lab, reference, strategy, samples, ranks):
    args = "steps=1", "optimizer.lr=0", f"data.val={samples}"
    lab.train("name=a", *args, f"distributed={strategy}", f"distributed.nproc={ranks}")
    ours, alone = status(lab["a"])["best"], status(reference(*args))["best"]
    assert ours == pytest.approx(alone)
    assert (ours["val/samples"], ours["val/counted"], ours["val/in_order"]) == (samples, samples, 1)


@pytest.mark.slow
def test_unused_parameters_are_named_or_allowed(lab, reference):
    args = *CALM, "model.spare=true"
    assert "spare.bias got no gradient" in lab.train(*args, "distributed.nproc=2", expect=1).output
    lab.train("name=a", *args, "distributed.nproc=2", "distributed.unused_parameters=true")
    torch.testing.assert_close(weights(lab["a"]), weights(reference(*args)), atol=1e-5, rtol=0)


@pytest.mark.slow
def test_a_shared_stream_gives_the_result_of_one_process(lab, reference):
    args = "data=streams", "determinism=exact", "batch.micro=6"
    lab.train("name=a", *args, "distributed.nproc=2", "stop_at=7", expect=75)
    lab.resume("a", "distributed.nproc=3")
    assert bits(weights(lab["a"])) == bits(weights(reference(*args)))
    assert status(lab["a"])["best"] == status(reference(*args))["best"]


@pytest.mark.slow
def test_streams_of_unequal_length_resume_and_never_hang(lab, reference):
    args = "data=streams", "data.self_sharding=true", "data.stateful=false", *FSDP
    lab.train("name=a", *args, "stop_at=7", expect=75)
    assert "as many processes as before" in lab.resume("a", "distributed.nproc=1", expect=2).output
    lab.resume("a")
    assert_same_run(lab["a"], reference(*args))
    assert (status(lab["a"])["best"]["val/samples"], status(lab["a"])["best"]["val/counted"]) == (101, 101)


@pytest.mark.slow
def test_fsdp_resumes_exactly_and_past_a_damaged_shard(lab, reference):
    args = *FSDP, "ema=0.9", "model.batchnorm=true", "precision=fp16", "optimizer.lr=1.0", "clip_norm=1"
    args += "batch.micro=6", "distributed.activation_checkpointing=true"
    lab.train("name=a", *args, "stop_at=7", expect=75)
    shards = sorted(lab["a"].glob("checkpoints/latest/shards/*.distcp"))
    assert len(shards) == 2
    shards[1].write_bytes(shards[1].read_bytes()[:-1])
    assert "goes on from step 5" in lab.resume("a").output
    assert_same_run(lab["a"], reference(*args))


@pytest.mark.slow
def test_checkpoints_move_between_fsdp_ddp_and_rank_counts(lab, reference):
    args = *CALM, "ema=0.9", "clip_norm=0.5"
    lab.train("name=a", *args, *FSDP, "stop_at=4", expect=75)
    lab.resume("a", "distributed.nproc=3", "stop_at=8", expect=75)
    lab.resume("a", "distributed=ddp", "stop_at=12", expect=75)
    lab.resume("a", *FSDP)
    for file in ("model.pt", "ema.pt"):
        torch.testing.assert_close(
            weights(lab["a"], file=file), weights(reference(*args), file=file), atol=1e-5, rtol=0
        )
    assert [row[2] for row in logged(lab["a"])] == pytest.approx([row[2] for row in logged(reference(*args))], abs=1e-4)


@pytest.mark.slow
def test_under_fsdp_each_rank_holds_only_its_share(lab):
    def largest_share(ranks):
        args = "distributed=fsdp", f"distributed.nproc={ranks}", "model.width=512", "stop_at=1"
        lab.train(f"name=on{ranks}", *args, expect=75)
        return max(path.stat().st_size for path in lab[f"on{ranks}"].glob("checkpoints/latest/shards/*.distcp"))

    assert largest_share(2) / largest_share(1) == pytest.approx(0.5, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(("first", "then"), [("fsdp", "ddp"), ("ddp", "fsdp")])
def test_channels_last_weights_keep_their_moments_when_the_layout_changes(lab, first, then):
    """FSDP makes them contiguous. Neither strategy changes the arithmetic of one process, but for rounding."""
    args = "steps=4", "device=cpu", "model.dropout=0", "diagnose.eval_batches=1", f"distributed={first}"
    args += ("+optimizer.eps=1e-4",)  # With the usual one, Adam magnifies the rounding of gradients near zero.
    lab.train("name=stayed", *args, preset=())
    lab.train("name=a", *args, "stop_at=2", preset=(), expect=75)
    lab.resume("a", f"distributed={then}")
    torch.testing.assert_close(weights(lab["a"]), weights(lab["stayed"]), atol=1e-4, rtol=0)
