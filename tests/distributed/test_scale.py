"""Big models and GPU code, as far as a CPU can show them."""

import os
import re
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.data import TensorDataset

from scaffold.base.torch_adapter import make_strictly_deterministic
from scaffold.building.device import LAYOUTS, choose_device
from scaffold.distributed import rank
from scaffold.distributed.collectives import full_tensor
from scaffold.distributed.sharded import ShardedLayout
from scaffold.distributed.summation_tree import subtrees_by_rank, tree_sum
from scaffold.launch.slurm import gpus_to_ask_for
from scaffold.loading.plan import split_batch
from scaffold.loading.reading import DeviceMover, MicroBatch
from scaffold.models.gpt import GPT
from scaffold.training import EvalBatches, Recipe, Task, TrainBatches, evaluate
from tests.harness import (
    LAB,
    ROOT,
    SCRIPTS,
    Process,
    assert_same_run,
    bits,
    logged,
    on_ranks,
    status,
    verified,
    weights,
)
from tests.training.test_learner import SGD, Classify, problem

FSDP = "distributed=fsdp", "distributed.nproc=2"


@given(st.integers(1, 600), st.integers(1, 9), st.integers(1, 600), st.booleans())
def test_every_sample_goes_to_exactly_one_rank(size, micro, processes, whole_micros):
    processes = min(processes, -(-size // micro) if whole_micros else size)
    by_rank = split_batch(size, micro, processes, whole_micros)
    assert [place for spans in by_rank for span in spans for place in span] == list(range(size))
    assert all(spans and all(0 < len(span) <= micro for span in spans) for spans in by_rank)


@given(st.lists(st.integers(1, 40), min_size=1, max_size=20))
def test_the_ranks_subtrees_make_up_the_one_tree(micros_by_rank):
    def written_out(leaves, known):
        return tree_sum(leaves, known, lambda left, right: f"({left}+{right})")

    def leaf(leaves):
        return str(leaves.start) if len(leaves) == 1 else None

    everything = range(sum(micros_by_rank))
    sent = {tree: written_out(tree, leaf) for trees in subtrees_by_rank(micros_by_rank) for tree in trees}
    assert written_out(everything, sent.get) == written_out(everything, leaf)


@pytest.mark.slow
def test_a_run_that_kills_move_over_1_3_5_and_2_processes_is_bitwise_identical_to_one_never_stopped(lab, reference):
    args = "determinism=exact", "batch.micro=2", "clip_norm=0.5"
    for processes, step in ((1, 7), (3, 11), (5, 15)):
        lab.train("name=a", *args, f"distributed.nproc={processes}", TRIP=f"group-SIGKILL@{step}", expect=-9)
    lab.train("name=a", *args, "distributed.nproc=2")
    assert [launch["processes"] for launch in status(lab["a"])["launches"]] == [1, 3, 5, 2]
    assert bits(weights(lab["a"])) == bits(weights(reference(*args)))
    assert logged(lab["a"]) == logged(reference(*args))
    assert status(lab["a"])["best"] == status(reference(*args))["best"]
    assert False not in verified(lab["a"]) and True in verified(lab["a"])


def step_among_fake_ranks(size, options):
    """The collectives of a step on the last of `size` ranks, and the elements that this rank holds."""
    dist.init_process_group("fake", rank=size - 1, world_size=size, store=FakeStore())
    model = nn.Sequential(nn.Linear(5, 1024), nn.Linear(1024, 3))
    task = Classify(model, Recipe(SGD, **options))
    data = TensorDataset(torch.randn(2000, 5), torch.zeros(2000).long())
    _, batch = next(TrainBatches(data, 1100, 1, micro=1, whole_micros=task.recipe.exact).after())
    with torch.profiler.profile() as profile:
        task.step(batch)
    names = [event.name for event in profile.events() if event.name.startswith("c10d::")]
    return names, getattr(model[0].weight, "to_local", lambda: model[0].weight)().numel()


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"exact": True}])
def test_a_step_makes_no_more_collectives_on_512_ranks_than_on_8(options):
    few, many = (on_ranks(1, step_among_fake_ranks, size, options)[0][0] for size in (8, 512))
    assert few == many and 1 <= len(many) <= 2


@pytest.mark.parametrize(("size", "shard_size", "rows"), [(512, None, 2), (512, 8, 128)])
@pytest.mark.slow
def test_under_fsdp_a_rank_of_a_large_job_holds_its_share(size, shard_size, rows):
    options = {"parallel": ShardedLayout(["Linear"], shard_size=shard_size)}
    assert on_ranks(1, step_among_fake_ranks, size, options)[0][1] == rows * 5


def test_a_step_reads_no_value_from_the_device():
    """On the meta device any such read, which would make the loop wait for a GPU, is an error."""
    recipe = Recipe(partial(SGD, foreach=False), device=torch.device("meta"), clip_norm=1, ema=0.9)
    task = Classify(problem()[0], recipe)
    _, batch = next(TrainBatches(problem()[1], 8, 1, micro=3, device="meta").after())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_device_module", lambda _: torch)  # The meta device has no generator to seed.
        assert task.step(batch)["loss"].total.is_meta


def test_moving_a_batch_keeps_channels_last():
    images = torch.ones(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    assert DeviceMover("meta")(MicroBatch(0, 2, [images])).data[0].stride() == images.stride()


def compilations_in_training():
    graphs = []
    original = torch.compile
    torch.compile = lambda *args, **options: original(*args, **options, backend=lambda g, _: graphs.append(g) or g)
    model, data = problem()
    task = Classify(model, Recipe(SGD, compile=True))
    for size in range(1, 12):
        evaluate(task, EvalBatches(data, size))
    before = len(graphs)
    for _, batch in TrainBatches(data, 8, 5).after():
        task.step(batch)
    return before, len(graphs)


def test_a_sequential_is_compiled_once_whatever_shapes_its_evaluations_have():
    assert on_ranks(1, compilations_in_training) == [(0, 1)]


def put_twice_at_one_index():
    torch.use_deterministic_algorithms(True, warn_only=True)
    make_strictly_deterministic("put_", "CPU")
    with pytest.raises(RuntimeError, match="does not have a deterministic implementation"):
        torch.zeros(3).put_(torch.tensor([0, 0]), torch.ones(2))
    return torch.is_deterministic_algorithms_warn_only_enabled()


def test_one_operator_can_be_strict_while_the_others_only_warn():
    """That is how attention gets its deterministic backward on CUDA."""
    assert on_ranks(1, put_twice_at_one_index) == [True]
    for name in ("flash", "efficient"):
        assert hasattr(torch.ops.aten, f"_scaled_dot_product_{name}_attention_backward")


def dtypes_under_fsdp_in_bf16():
    model, data = problem()
    task = Classify(model, Recipe(SGD, precision="bf16", parallel=ShardedLayout(["Linear"])))
    gathered = []
    model[0].register_forward_pre_hook(lambda layer, _: gathered.append(layer.weight.dtype))
    task.step(next(TrainBatches(data, 8, 1).after())[1])
    return gathered, model[0].weight.dtype, model[0].weight.grad.dtype


def test_fsdp_gathers_bf16_and_keeps_float32(on_two_ranks):
    assert on_two_ranks[0]["dtypes"] == ([torch.bfloat16], torch.float32, torch.float32)


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(5), nn.Linear(5, 5)

    def forward(self, x, angles):
        self.given = angles
        return self.linear(self.norm(x + angles.cos()))


class Rotating(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Rotary()])

    def forward(self, x):
        return self.blocks[0](x, torch.full((5,), 997.3))


def angles_under_fsdp_in_bf16():
    task = Classify(Rotating(), Recipe(SGD, precision="bf16", parallel=ShardedLayout()))
    task.step(next(TrainBatches(problem()[1], 8, 1).after())[1])
    return task.model.blocks[0].given


def test_fsdp_in_bf16_hands_a_block_its_inputs_unrounded(on_two_ranks):
    assert on_two_ranks[0]["angles"].equal(torch.full((5,), 997.3))


class Generating(GPT):
    def generate(self, tokens, length):
        for _ in range(length):
            tokens = torch.cat([tokens, self.forward(tokens)[:, -1:].argmax(2)], 1)
        return tokens


class Completes(Task):
    def forward(self, batch):
        return {"outputs": [self.model.generate(row[None], 1 + int(row[0]) % 5)[0].tolist() for row in batch[0]]}

    def summarize(self, outputs):
        return {"completions": str(outputs)}


def completions(strategy):
    torch.manual_seed(0)
    task = Completes(Generating(20, 16, 2, 2, 8, 0.0), Recipe(SGD, parallel=LAYOUTS[strategy]()))
    return evaluate(task, EvalBatches(TensorDataset(torch.arange(14).view(7, 2)), 2))["completions"]


def test_generate_works_under_fsdp_though_the_ranks_generate_unequal_lengths(on_two_ranks):
    assert [found["completions"] for found in on_two_ranks] == [completions("ddp")] * 2


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.Sequential(*(nn.Linear(5, 3) for _ in range(3)))

    def forward(self, x):
        return self.experts[rank()](x)


def experts_trained(strategy):
    data = problem()[1]
    torch.manual_seed(0)
    recipe = Recipe(partial(SGD, weight_decay=0.1), parallel=LAYOUTS[strategy](unused_parameters=True))
    task = Classify(Experts(), recipe)
    for _, batch in TrainBatches(data, 8, 3).after():
        task.step(batch)
    return {key: full_tensor(value) for key, value in task.model.state_dict().items()}


def test_fsdp_treats_parameters_that_some_or_all_ranks_leave_unused_as_ddp_does(on_two_ranks):
    for found in on_two_ranks:
        torch.testing.assert_close(found["fsdp experts"], found["ddp experts"])


def all_two_rank_cases():
    return {
        "dtypes": dtypes_under_fsdp_in_bf16(),
        "angles": angles_under_fsdp_in_bf16(),
        "completions": completions("fsdp"),
        "fsdp experts": experts_trained("fsdp"),
        "ddp experts": experts_trained("ddp"),
    }


@pytest.fixture(scope="module")
def on_two_ranks():
    """Each rank's results for the tests above, which share one pair of processes."""
    return on_ranks(2, all_two_rank_cases)


@pytest.mark.slow
def test_meta_init_and_sharding_groups_give_the_weights_of_plain_fsdp(lab, reference):
    args = "distributed=fsdp", "distributed.nproc=4", "model.width=192", "steps=8"
    lab.train("name=a", *args, "distributed.meta_init=true", "stop_at=5", expect=75)
    lab.resume("a")
    assert_same_run(lab["a"], reference(*args))
    start = f"init_from={lab['a']}"
    lab.train("name=b", *args, start, "distributed.meta_init=true", "distributed.shard_size=2")
    lab.train("name=c", *args, start)
    torch.testing.assert_close(weights(lab["b"]), weights(lab["c"]), atol=1e-3, rtol=0)


@pytest.mark.slow
def test_with_meta_init_no_rank_ever_holds_much_more_than_its_share(lab):
    args = "distributed=fsdp", "distributed.nproc=4", "distributed.meta_init=true", "model._target_=__main__.Deep"
    args += "optimizer=sgd", "optimizer.momentum=0", "name=a", "diagnose.eval_batches=1"
    share = 105
    first = Process(SCRIPTS / "deep_and_measured.py", *LAB, *args, "steps=1", cwd=lab.path).wait(timeout=300).output
    second = (
        Process(SCRIPTS / "deep_and_measured.py", "resume=outputs/a", "steps=2", cwd=lab.path).wait(timeout=300).output
    )
    growth = [int(number) for number in re.findall(r"grew (\d+)", first + second)]
    print(growth)
    assert len(growth) == 16 and max(growth) < 1.7 * share, growth


@pytest.mark.slow
@pytest.mark.parametrize(
    "preset",
    ["seed=0", *(f"{path.parent.name}={path.stem}" for path in sorted(ROOT.glob("conf/[de][ex][bp]*/*.yaml")))],
)
def test_each_shipped_experiment_and_preset_runs_under_fsdp(lab, preset):
    (lab.path / "text.txt").write_text("abcdefgh" * 999)
    fashion = Path("/usr/share/datasets/fashion-mnist")
    if "fashion" in preset and not fashion.exists():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    extra = {"char_lm": ["data.path=text.txt", "task.sample_length=5"], "fashion_mnist": [f"data.root={fashion}"]}
    args = *FSDP, preset, *extra.get(preset.split("=")[1], []), "steps=3", "diagnose.eval_batches=1"
    lab.train("name=a", *args, preset=())
    assert (status(lab["a"])["status"], status(lab["a"])["step"]) == ("finished", 3)


@pytest.mark.slow
def test_the_default_experiment_runs_on_eight_ranks(lab):
    args = "steps=3", "model.dropout=0", "optimizer=sgd", "determinism=exact", "batch.micro=5"
    lab.train("name=one", *args, preset=())
    lab.train("name=exact", *args, "distributed.nproc=8", preset=())
    assert logged(lab["exact"])[0] == logged(lab["one"])[0]
    assert status(lab["exact"])["step"] == 3


@pytest.mark.parametrize(
    ("device", "partition", "expected"),
    [("auto", None, None), ("auto", "big", 4), ("cpu", "big", None), ("cuda", None, 4)],
)
def test_slurm_is_asked_for_a_gpu_for_each_rank(tmp_path, monkeypatch, device, partition, expected):
    (tmp_path / "sinfo").write_text("#!/bin/sh\necho 'small* (null)'\necho 'big gpu:a100:8(S:0-1)'\n")
    (tmp_path / "sinfo").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert gpus_to_ask_for(device, partition, tasks=4, processes=1) == expected


def test_a_slurm_task_that_sees_one_gpu_takes_it_whatever_its_rank(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setenv("SLURM_GPUS_PER_TASK", "1")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    assert choose_device("auto", local_rank=3, processes=4) == torch.device("cuda:0")
