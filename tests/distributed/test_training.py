"""The same result on any number of processes."""

import json

import pytest
import torch

from tests.harness import assert_same_run, bits, logged, status, verified, weights

CALM = "model.dropout=0", "data.noise=0"  # Random draws follow the micro-batches, which follow the ranks.
FSDP = "distributed=fsdp", "distributed.nproc=2"


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow), pytest.param(4, marks=pytest.mark.slow)])
def test_resume_is_exact_on_several_ranks(lab, resumes, ranks):
    resumes(f"distributed.nproc={ranks}", "model.batchnorm=true", "model.width=64", "batch.micro=4")
    scored = json.loads(lab.scaffold("eval", lab["a"], "--json").output)
    assert scored["val/loss"] == status(lab["a"])["best"]["val/loss"]


@pytest.mark.parametrize("micro", [2, 3])
@pytest.mark.slow
def test_exact_gives_the_same_bits_on_any_power_of_two_of_ranks(lab, reference, micro):
    args = "determinism=exact", f"batch.micro={micro}", "clip_norm=0.5"
    lab.train("name=a", *args, "distributed.nproc=4", "stop_at=7", expect=75)
    lab.train("name=a", *args, "stop_at=11", expect=75)
    lab.train("name=a", *args, "distributed.nproc=2")
    assert bits(weights(lab["a"])) == bits(weights(reference(*args)))
    assert status(lab["a"])["best"] == status(reference(*args))["best"]
    assert verified(lab["a"]) == [None, True, True]


def test_another_number_of_ranks_repeats_and_skips_no_sample(lab, reference):
    lab.train("name=a", *CALM, "distributed.nproc=3", "stop_at=7", expect=75, READS="parted")
    lab.train("name=a", *CALM, "distributed.nproc=2", READS="parted")
    lab.train("name=b", *CALM, READS="whole")
    parted, whole = ((lab.path / name).read_text().split() for name in ("parted", "whole"))
    assert sorted(parted) == sorted(whole + whole[7 * 24 : 8 * 24])  # A stop reads one more step, for its fingerprint.
    torch.testing.assert_close(weights(lab["a"]), weights(lab["b"]), atol=1e-5, rtol=0)
    assert [row[2] for row in logged(lab["a"])] == pytest.approx([row[2] for row in logged(lab["b"])], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize(("samples", "ranks"), [(101, 3), (1, 2)])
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
def test_a_shared_stream_is_dealt_out_as_on_one_process(lab, reference):
    args = "data=streams", "determinism=exact", "batch.micro=6"
    lab.train("name=a", *args, "distributed.nproc=2", "stop_at=7", expect=75)
    lab.resume("a", "distributed.nproc=4")
    assert bits(weights(lab["a"])) == bits(weights(reference(*args)))
    assert status(lab["a"])["best"] == status(reference(*args))["best"]


@pytest.mark.parametrize("setting", [pytest.param("distributed=fsdp", marks=pytest.mark.slow), "data.stateful=false"])
@pytest.mark.slow
def test_streams_of_unequal_length_resume_and_never_hang(lab, reference, setting):
    args = "data=streams", "data.self_sharding=true", "distributed.nproc=2", setting
    lab.train("name=a", *args, "stop_at=7", expect=75)
    assert "as many processes as before" in lab.resume("a", "distributed.nproc=1", expect=2).output
    lab.resume("a")
    assert_same_run(lab["a"], reference(*args))
    assert (status(lab["a"])["best"]["val/samples"], status(lab["a"])["best"]["val/counted"]) == (101, 101)


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting", ["ema=0.9 clip_norm=0.5 model.batchnorm=true", "precision=fp16 optimizer.lr=1.0 clip_norm=1"]
)
def test_fsdp_resumes_exactly_and_past_a_damaged_shard(lab, reference, setting):
    args = *FSDP, *setting.split(), "batch.micro=6", "distributed.activation_checkpointing=true"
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

    assert largest_share(4) / largest_share(1) == pytest.approx(0.25, abs=0.02)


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
