import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import lr_scheduler
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import TensorDataset

from scaffold.distributed import buckets, summation_tree
from scaffold.distributed.sharded import ShardedLayout
from scaffold.training import EvalBatches, Mean, Recipe, Task, TrainBatches, evaluate, schedules
from scaffold.training.results import numbers_in
from tests.harness import bits, on_ranks

SGD = partial(torch.optim.SGD, lr=0.1)


class Classify(Task):
    def forward(self, batch):
        return {"loss": cross_entropy(self.model(batch[0]), batch[1], reduction="none")}


class Masked(Task):
    def forward(self, batch):
        losses = (self.model(batch[0]) - 1) ** 2
        return {"loss": Mean((losses * batch[2]).sum(), batch[2].sum())}


def problem():
    torch.manual_seed(0)
    mask = torch.arange(3) < torch.randint(0, 4, (24, 1))
    data = TensorDataset(torch.randn(24, 5), torch.randint(0, 3, (24,)), mask)
    return nn.Sequential(nn.Linear(5, 7), nn.LayerNorm(7), nn.Tanh(), nn.Linear(7, 3)), data


def trained(kind, recipe, steps, size=8, micro=None):
    model, data = problem()
    task = kind(model, recipe)
    rates = []
    for _, batch in TrainBatches(data, size, steps, micro=micro).after():
        task.step(batch)
        rates.append(task.learner.lr)
    return task, rates


@pytest.mark.parametrize(("micro", "tolerance"), [(None, 0), (3, 1e-5)])
def test_weights_match_a_plain_loop_fed_the_same_batches(micro, tolerance):
    model, data = problem()
    groups = [
        {"params": [model[0].weight]},
        {"params": [model[0].bias, *model[1].parameters()], "weight_decay": 0},
        {"params": [model[3].weight], "lr": 0.02},
        {"params": [model[3].bias], "lr": 0.02, "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.01, weight_decay=0.1, fused=True)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    average.update_parameters(model)
    for _, batch in TrainBatches(data, 8, 10).after():
        inputs, labels, _ = batch.micros[0].data
        optimizer.zero_grad()
        cross_entropy(model(inputs), labels).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        average.update_parameters(model)
    adamw = partial(torch.optim.AdamW, lr=0.01, weight_decay=0.1)
    recipe = Recipe(adamw, clip_norm=0.5, decay_biases_and_norms=False, lr_factors={"3": 2}, ema=0.9)
    task, _ = trained(Classify, recipe, 10, micro=micro)
    torch.testing.assert_close(task.model.state_dict(), model.state_dict(), atol=tolerance, rtol=0)
    torch.testing.assert_close(task.ema.state_dict(), average.module.state_dict(), atol=tolerance, rtol=0)
    expected = cross_entropy(average(data.tensors[0]), data.tensors[1]).item()
    assert evaluate(task, EvalBatches(data, 5))["loss"] == pytest.approx(expected, abs=1e-5)
    torch.testing.assert_close(task.model.state_dict(), model.state_dict(), atol=tolerance, rtol=0)


def masked_gradients(recipe):
    buckets.FIRST_BUCKET_BYTES = 16  # several buckets, so that some are sent during backward
    buckets.LARGEST_BUCKET_BYTES = 16  # and several under `exact` too
    task, _ = trained(Masked, recipe, 1, size=24, micro=5)
    return [getattr(each.grad, "full_tensor", each.grad.clone)() for each in task.model.parameters()]


@pytest.mark.parametrize(
    ("ranks", "options"),
    [(1, {}), (1, {"exact": True}), (3, {}), (2, {"exact": True}), (3, {"parallel": ShardedLayout(["Linear"])})],
)
def test_uneven_token_counts_give_the_full_batch_gradient(ranks, options):
    model, data = problem()
    inputs, _, mask = data.tensors
    ((model(inputs) - 1) ** 2)[mask].mean().backward()
    for found in on_ranks(ranks, masked_gradients, Recipe(SGD, **options)):
        torch.testing.assert_close(found, [each.grad for each in model.parameters()])


def collectives_in_a_step(exact=False, first_bucket_bytes=buckets.FIRST_BUCKET_BYTES):
    buckets.FIRST_BUCKET_BYTES = first_bucket_bytes
    task, _ = trained(Classify, Recipe(SGD, exact=exact), 0)
    with torch.profiler.profile() as profile:
        task.step(next(TrainBatches(problem()[1], 24, 1, micro=2).after())[1])
    return [event.name for event in profile.events() if event.name.startswith("c10d::")]


def test_accumulation_syncs_once_a_step():
    assert on_ranks(2, collectives_in_a_step) == [["c10d::allreduce_"]] * 2


def test_exact_has_no_small_buckets_since_it_cannot_overlap_them():
    assert on_ranks(2, collectives_in_a_step, True, 16) == [["c10d::alltoall_base_"]] * 2


def exact_gradients(largest_sent_whole):
    summation_tree.MAX_EXTRA_BYTES = largest_sent_whole
    task, _ = trained(Classify, Recipe(SGD, exact=True), 0)
    with torch.profiler.profile() as profile:
        task.step(next(TrainBatches(problem()[1], 21, 1, micro=3, whole_micros=True).after())[1])
    gathers = sum(event.name == "c10d::allgather_" for event in profile.events())
    return bits([each.grad for each in task.model.parameters()]), gathers


@pytest.mark.parametrize(("largest_sent_whole", "gathers"), [(0, 1), (2**18, 0)])
def test_an_exact_sum_has_the_bits_of_one_process_whether_it_is_sent_whole_or_in_slices(largest_sent_whole, gathers):
    [(expected, _)] = on_ranks(1, exact_gradients, 0)
    assert on_ranks(3, exact_gradients, largest_sent_whole) == [(expected, gathers)] * 3


def test_a_batch_with_nothing_to_count_leaves_the_weights_alone():
    model, data = problem()
    data.tensors[2].fill_(False)
    before = bits(model.state_dict())
    Masked(model, Recipe(SGD)).step(next(TrainBatches(data, 8, 1).after())[1])
    assert bits(model.state_dict()) == before


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (partial(schedules.cosine, floor=0.1), partial(lr_scheduler.CosineAnnealingLR, T_max=8, eta_min=0.01)),
        (schedules.linear, partial(lr_scheduler.LinearLR, start_factor=1, end_factor=0, total_iters=8)),
        (partial(schedules.stepwise, every=3), partial(lr_scheduler.StepLR, step_size=3)),
        (partial(schedules.constant, warmup=4), partial(lr_scheduler.LinearLR, start_factor=0.25, total_iters=3)),
        (
            partial(schedules.cosine, warmup=2),
            partial(
                lr_scheduler.SequentialLR,
                schedulers=[
                    partial(lr_scheduler.LinearLR, start_factor=0.5, total_iters=1),
                    partial(lr_scheduler.CosineAnnealingLR, T_max=6),
                ],
                milestones=[2],
            ),
        ),
    ],
)
def test_schedules_match_torchs_schedulers(ours, theirs):
    rates = [trained(Classify, Recipe(SGD, schedule, steps=8), 8)[1] for schedule in (ours, theirs)]
    assert rates[0] == pytest.approx(rates[1])


@pytest.mark.parametrize("name", ["LBFGS", "RMSprop", "Adagrad", "Adafactor", "NAdam"])
def test_any_torch_optimizer_learns(name):
    scores = []
    for steps in (0, 10):
        task, _ = trained(Classify, Recipe(partial(getattr(torch.optim, name), lr=0.02)), steps, size=24)
        scores.append(evaluate(task, EvalBatches(problem()[1], 24))["loss"])
    assert scores[1] < scores[0] - 0.02


def test_evaluation_weighs_a_lone_mean_by_its_samples_and_restores_modes():
    class Reduced(Task):
        def forward(self, batch):
            return {"loss": cross_entropy(self.model(batch[0]), batch[1])}

    model, data = problem()
    expected = cross_entropy(copy.deepcopy(model)(data.tensors[0]), data.tensors[1]).item()
    task = Reduced(model, Recipe(SGD))
    model[1].eval()
    assert evaluate(task, EvalBatches(data, 23))["loss"] == pytest.approx(expected)
    assert (model.training, model[0].training, model[1].training) == (True, True, False)


@pytest.mark.slow
def test_torchmetrics_objects_score_each_evaluation_afresh():
    torchmetrics = pytest.importorskip("torchmetrics")

    class Scored(Task):
        def forward(self, batch):
            self.matrix.update(logits := self.model(batch[0]), batch[1])
            return {"outputs": (logits, batch[1])}

        def summarize(self, outputs):
            return {"auroc": self.auroc(*outputs), "matrix": self.matrix.compute()}

    model, data = problem()
    task = Scored(model, Recipe(SGD))
    task.auroc = torchmetrics.AUROC("multiclass", num_classes=3)
    task.matrix = torchmetrics.ConfusionMatrix("multiclass", num_classes=3)
    logits, labels = model(data.tensors[0]), data.tensors[1]
    for _ in range(2):
        results = evaluate(task, EvalBatches(data, 5))
        assert results["matrix"].flatten().tolist() == (labels * 3 + logits.argmax(1)).bincount(minlength=9).tolist()
        assert results["auroc"] == torchmetrics.functional.auroc(logits, labels, "multiclass", num_classes=3)


def test_vectors_and_integer_tables_are_numbers_and_the_rest_is_media():
    results = {
        "a": torch.ones(()),
        "b": torch.tensor([2, 3]),
        "c": torch.tensor([[4], [5]]),
        "d": torch.ones(2, 2),
        "e": "",
    }
    assert numbers_in(results, "val/") == {"val/a": 1, "val/b/0": 2, "val/b/1": 3, "val/c/0/0": 4, "val/c/1/0": 5}


def test_an_optimizers_hooks_are_called():
    task, _ = trained(Classify, Recipe(SGD), 1)
    calls = []
    task.learner.optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    task.step(next(TrainBatches(problem()[1], 8, 1).after())[1])
    assert calls == ["after"]


@pytest.mark.parametrize("as_count", [int, torch.as_tensor])
def test_a_micro_batch_without_a_token_counts_for_nothing(as_count):
    class Masked(Task):
        def forward(self, batch):
            labels = batch[1].masked_fill(batch[0][:, 0] < 0.5, -100)
            count = as_count((labels != -100).sum())
            return {"loss": Mean(nn.functional.cross_entropy(self.model(batch[0]), labels) * count, count)}

    (model, data), (plain, _) = problem(), problem()
    task, optimizer = Masked(model, Recipe(SGD)), SGD(plain.parameters())
    inputs, labels, *_ = data.tensors
    for _, batch in TrainBatches(data, len(data), 2, micro=2).after():
        found = task.step(batch)["loss"]
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(plain(inputs), labels.masked_fill(inputs[:, 0] < 0.5, -100))
        loss.backward()
        optimizer.step()
        torch.testing.assert_close(found.total / found.count, loss)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
