"""What is particular to a Mac."""

import pytest

from tests.harness import LAB, Process, status

pytestmark = pytest.mark.gpu("mps")
CHAR_LM = "experiment=char_lm", "data.path=text.txt", "steps=1", "task.sample_length=1", "diagnose.eval_batches=1"


@pytest.mark.parametrize("setting", ["distributed=fsdp", "distributed.nproc=2"])
def test_what_needs_collectives_takes_the_cpu_and_refuses_mps_by_name(lab, setting):
    lab.train("name=a", "device=auto", "steps=1", setting)
    assert status(lab["a"])["launches"][0]["gpu"] is None
    assert "device=mps works with neither" in lab.train("device=mps", setting, expect=2).output


def test_an_embedding_is_refused_under_exact_and_accepted_in_silence_if_fast_or_frozen(lab):
    (lab.path / "text.txt").write_text("abcdefgh" * 99)
    assert "nn.Embedding's gradients differ" in lab.train(*CHAR_LM, "determinism=exact", preset=(), expect=2).output
    for setting in ("determinism=fast", "freeze=[tokens,positions]"):
        assert "Warning" not in lab.train(*CHAR_LM, setting, preset=()).output


def test_a_resume_on_the_cpu_names_the_gpu_as_what_has_changed(lab):
    args = "name=a", "device=auto", "determinism=exact", "batch.micro=6"
    lab.train(*args, "stop_at=7", expect=75)
    assert "the GPU: mps -> None" in lab.train(*args, "distributed.nproc=2").output


def test_check_compares_two_processes_with_one_on_the_same_device(lab):
    args = *LAB, "task._target_=research.Plain", "device=auto", "determinism=exact", "batch.micro=6"
    assert Process("-m", "scaffold", "check", *args, cwd=lab.path).wait(timeout=400).output.count("ok    ") == 6
