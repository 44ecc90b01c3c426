"""Each kind of optimizer, schedule and freezing, against a plain torch loop that is fed the same batches."""

import copy
import math
from contextlib import nullcontext
from functools import partial, wraps
from itertools import islice

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import TensorDataset

from scaffold.base.findings import Refusal, allowing
from scaffold.distributed import all_gather, rank, world_size
from scaffold.distributed.collectives import full_tensor
from scaffold.distributed.layout import Layout
from scaffold.distributed.sharded import ShardedLayout
from scaffold.errors import Failure, Mistake
from scaffold.training import EvalBatches, Recipe, Task, TrainBatches, evaluate, schedules
from scaffold.training.optimizers import muon
from tests.harness import ROOT, Process, bits, on_ranks
from tests.training.test_learner import SGD, Classify, problem

STEPS = 8
MOMENTUM = partial(torch.optim.SGD, lr=0.1, momentum=0.9)


def batches(after=0, **options):
    return TrainBatches(problem()[1], 8, STEPS, **options).after(after)


def ours(recipe, make_model=lambda: problem()[0], before_step=lambda task, step: None, kind=Classify):
    """The trained task. A second task, which is restored from it halfway, must end with the same bits."""
    task = kind(make_model(), recipe)
    for step, batch in batches():
        before_step(task, step)
        task.step(batch)
        if step == STEPS // 2:
            halfway = copy.deepcopy(task.state_dict())
    restored = kind(make_model(), recipe)
    restored.load_state_dict(halfway)
    for step, batch in batches(STEPS // 2):
        before_step(restored, step)
        restored.step(batch)
    assert bits(whole(restored.model)) == bits(whole(task.model))
    return task


def whole(model):
    return {key: full_tensor(value) for key, value in model.state_dict().items()}


def plain_loop(model, update):
    """`update(step, closure)` is called with the step's gradients in place."""
    for step, batch in batches():
        inputs, labels, _ = batch.micros[0].data

        def closure(inputs=inputs, labels=labels):
            model.zero_grad()
            loss = cross_entropy(model(inputs), labels)
            loss.backward()
            return loss

        closure()
        update(step, closure)
    return model.state_dict()


def test_muon_trains_the_hidden_matrices_and_adamw_the_rest():
    model, _ = problem()
    hidden = torch.optim.Muon([model[0].weight], 0.02, 0.1, 0.9, adjust_lr_fn="match_rms_adamw")
    rest = torch.optim.AdamW(list(model.parameters())[1:], 0.02, weight_decay=0.1)
    expected = plain_loop(model, lambda *_: (hidden.step(), rest.step()))
    task = ours(Recipe(partial(muon, lr=0.02, momentum=0.9, betas=(0.9, 0.999), weight_decay=0.1, exclude=["3"])))
    torch.testing.assert_close(task.model.state_dict(), expected)


class Sam(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.base = torch.optim.SGD(self.param_groups, lr=lr, momentum=0.9)
        self.param_groups = self.base.param_groups

    @torch.no_grad()
    def step(self, closure):
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        before = [parameter.clone() for parameter in parameters]
        for parameter in parameters:
            parameter += 0.05 * parameter.grad
        torch.enable_grad()(closure)()
        for parameter, value in zip(parameters, before, strict=True):
            parameter.copy_(value)
        self.base.step()


class Lookahead(torch.optim.Optimizer):
    """As the public ones, it never calls Optimizer's constructor."""

    def __init__(self, params, lr):
        self.inner = torch.optim.Adam(params, lr)
        self.param_groups, self.defaults = self.inner.param_groups, self.inner.defaults
        self.slow = [parameter.detach().clone() for parameter in self.param_groups[0]["params"]]
        self.count = 0

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.count += 1
        for slow, fast in zip(self.slow, self.param_groups[0]["params"], strict=True) if self.count % 3 == 0 else ():
            fast.copy_(slow.lerp_(fast, 0.5))

    def state_dict(self):
        return {"slow": self.slow, "count": self.count}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("kind", [Sam, Lookahead])
def test_an_optimizer_may_need_a_closure_or_wrap_another(kind):
    model, _ = problem()
    optimizer = kind(model.parameters(), lr=0.05)
    expected = plain_loop(model, lambda _, closure: optimizer.step(*[closure] * (kind is Sam)))
    torch.testing.assert_close(ours(Recipe(partial(kind, lr=0.05))).model.state_dict(), expected)


def test_an_optimizer_that_insists_on_an_optional_closure_is_told_how_to_get_one():
    class Insists(Sam):
        def step(self, closure=None):
            assert closure is not None

    with pytest.raises(AssertionError) as caught:
        ours(Recipe(partial(Insists, lr=0.05)))
    assert "`def step(self, closure)`" in caught.value.__notes__[0]


@pytest.mark.parametrize("line_search", [None, "strong_wolfe"])
def test_lbfgs_matches_a_plain_loop_also_under_accumulation(line_search):
    lbfgs = partial(torch.optim.LBFGS, lr=0.3, max_iter=3, line_search_fn=line_search)
    inputs, labels, _ = problem()[1].tensors
    data = TensorDataset(inputs.double(), labels)
    model = problem()[0].double()
    task = Classify(copy.deepcopy(model), Recipe(lbfgs))
    optimizer = lbfgs(model.parameters())

    def closure():
        model.zero_grad()
        loss = cross_entropy(model(inputs.double()), labels)
        loss.backward()
        return loss

    for _, batch in TrainBatches(data, 24, 3, micro=7).after():
        task.step(batch)
        optimizer.step(closure)
    torch.testing.assert_close(task.model.state_dict(), model.state_dict())


@pytest.mark.slow
def test_a_schedule_free_optimizer_is_scored_and_saved_with_its_evaluation_weights():
    schedulefree = pytest.importorskip("schedulefree")
    model, data = problem()
    optimizer = schedulefree.AdamWScheduleFree(model.parameters(), lr=0.05)
    optimizer.train()
    plain_loop(model, lambda *_: optimizer.step())
    optimizer.eval()
    task = ours(
        Recipe(partial(schedulefree.AdamWScheduleFree, lr=0.05)),
        before_step=lambda task, _: evaluate(task, EvalBatches(data, 24)),
    )
    torch.testing.assert_close(task.state_dict()["model"], model.state_dict())
    expected = cross_entropy(model(data.tensors[0]), data.tensors[1]).item()
    assert evaluate(task, EvalBatches(data, 24))["loss"] == pytest.approx(expected)


@pytest.mark.slow
def test_timms_optimizer_factory_and_scheduler_match_a_plain_loop(vision_python, tmp_path):
    script = ROOT / "tests/lab/timm_against_plain.py"
    assert "The weights agree." in Process(vision_python, script, cwd=tmp_path, cold=True).wait(timeout=300).output


def test_rate_factors_hold_under_one_cycle():
    model, _ = problem()
    groups = [{"params": model[:3].parameters()}, {"params": model[3].parameters()}]
    optimizer = torch.optim.SGD(groups, lr=0.1)
    scheduler = lr_scheduler.OneCycleLR(optimizer, [0.1, 0.5], STEPS)
    expected = plain_loop(model, lambda *_: (optimizer.step(), scheduler.step()))
    one_cycle = partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=STEPS)
    torch.testing.assert_close(ours(Recipe(SGD, one_cycle, lr_factors={"3": 5})).model.state_dict(), expected)


@pytest.mark.parametrize(("mode", "expected"), [("max", 0.1), ("min", 0.001)])
def test_a_plateau_schedule_follows_the_monitors_mode(mode, expected):
    task = Classify(problem()[0], Recipe(SGD, partial(lr_scheduler.ReduceLROnPlateau, patience=0), monitor_mode=mode))
    for rising in (0.1, 0.2, 0.3):
        task.learner.rates.observe(rising)
    task.step(next(batches())[1])
    assert task.learner.lr == pytest.approx(expected)


def test_wsd_warms_up_holds_and_decays():
    factors = [schedules.wsd(step, 10, decay=4, warmup=2, floor=0.2) for step in range(1, 11)]
    assert factors == pytest.approx([0.5, 1, 1, 1, 1, 1, 1, 0.8, 0.6, 0.4])


def test_a_lazy_matrix_is_decayed_and_its_bias_is_not():
    recipe = Recipe(partial(SGD, weight_decay=0.5), decay_biases_and_norms=False)
    task = Classify(nn.Sequential(nn.LazyLinear(3)), recipe)
    task.step(next(batches())[1])
    groups = task.learner.optimizer.param_groups
    assert {group["params"][0].ndim: group["weight_decay"] for group in groups} == {2: 0.5, 1: 0}


def half_frozen():
    model, _ = problem()
    model[0].requires_grad_(False)
    return model


def unfrozen_at_step_3(by_recipe, options):
    def unfreeze(task, step):
        if step == 3 and not by_recipe:
            task.model.requires_grad_(True)

    until = {"freeze_until": 2, "frozen_names": ["0.weight", "0.bias"]} if by_recipe else {}
    return whole(ours(Recipe(partial(torch.optim.AdamW, lr=0.05), **until, **options), half_frozen, unfreeze).model)


@pytest.mark.parametrize(
    ("ranks", "by_recipe", "options", "tolerance"),
    [
        (1, False, {}, 1e-5),
        (2, True, {}, 1e-5),
        (2, False, {"parallel": ShardedLayout(["Linear"])}, 1e-5),
        (2, True, {"parallel": ShardedLayout(["Linear"]), "precision": "bf16"}, 0.05),
    ],
)
def test_a_parameter_that_is_unfrozen_trains_from_then_on(ranks, by_recipe, options, tolerance):
    model = half_frozen()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    expected = plain_loop(model, lambda step, _: (optimizer.step(), step == 2 and model.requires_grad_(True)))
    assert (expected["0.weight"] - half_frozen()[0].weight).abs().max() > 0.2
    for found in on_ranks(ranks, unfrozen_at_step_3, by_recipe, options):
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


def test_skipped_steps_make_no_update_but_move_the_schedule_on():
    model, _ = problem()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def update(step, _):
        optimizer.param_groups[0]["lr"] = 0.1 * 0.5 ** (step - 1)
        if step not in (2, 6):
            optimizer.step()

    halving = partial(lr_scheduler.ExponentialLR, gamma=0.5)
    task = ours(Recipe(MOMENTUM, halving, skip_steps={2, 6}))
    torch.testing.assert_close(task.model.state_dict(), plain_loop(model, update))


class Spiking(Classify):
    """The last rank's loss is NaN in the steps that `bad` has."""

    bad = (2, 6)

    def train_step(self, batch):
        self.factor = torch.nan if batch.step in self.bad and rank() == world_size() - 1 else 1.0
        return super().train_step(batch)

    def forward(self, batch):
        return super().forward([batch[0] * self.factor, batch[1]])


def with_batchnorm():
    torch.manual_seed(0)
    return nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 3))


def nonfinite_and_listed():
    nonfinite = ours(Recipe(SGD, skip_nonfinite=True), with_batchnorm, kind=Spiking)
    return nonfinite.model.state_dict(), ours(Recipe(SGD, skip_steps={2, 6}), with_batchnorm).model.state_dict()


def test_all_ranks_leave_out_an_update_that_is_not_finite_on_one():
    for nonfinite, listed in on_ranks(2, nonfinite_and_listed):
        assert bits(nonfinite) == bits(listed)


def test_many_updates_in_a_row_that_are_not_finite_end_the_run():
    task = Spiking(problem()[0], Recipe(SGD, skip_nonfinite=True))
    task.bad = range(3, 99)
    with pytest.raises(Failure, match="20 updates in a row were not finite, up to step 22"):
        for _, batch in TrainBatches(problem()[1], 8, 99).after():
            task.step(batch)


def test_fused_sgd_takes_a_first_gradient_that_comes_late():
    class Late(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.shift = problem()[0], nn.Parameter(torch.zeros(3))
            self.register_buffer("calls", torch.tensor(0))

        def forward(self, x):
            self.calls += 1
            return self.body(x) + (self.shift if self.calls > 2 else 0)

    model = Late()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    task = ours(Recipe(MOMENTUM), Late)
    assert task.learner.optimizer.defaults["fused"]
    torch.testing.assert_close(task.model.state_dict(), plain_loop(model, lambda *_: optimizer.step()))


def test_fused_sgd_has_no_momentum_after_a_first_step_that_fp16_skips():
    task = Spiking(problem()[0], Recipe(MOMENTUM, precision="fp16"))
    task.bad = (1,)
    for parameter in task.model.parameters():
        torch.full_like(parameter, 7)  # Memory that is handed out again now holds sevens.
    task.step(next(batches())[1])
    assert [state["momentum_buffer"].count_nonzero() for state in task.learner.optimizer.state.values()] == [0] * 6


def test_weights_in_half_precision_are_warned_of(caplog):
    Classify(problem()[0].bfloat16(), Recipe(SGD))
    assert "trained with bfloat16 weights" in caplog.text


def test_activation_checkpointing_counts_each_batch_once_in_batchnorm():
    def make_model():
        return nn.Sequential(with_batchnorm(), nn.Dropout())

    recomputed = ours(Recipe(SGD, parallel=Layout(blocks=["Sequential"], activation_checkpointing=True)), make_model)
    assert recomputed.model[0][0].num_batches_tracked == STEPS
    assert bits(recomputed.model.state_dict()) == bits(ours(Recipe(SGD), make_model).model.state_dict())


@pytest.mark.slow
def test_activation_checkpointing_works_with_the_cache_of_a_transformers_model():
    transformers = pytest.importorskip("transformers")

    class Tokens(Task):
        def forward(self, batch):
            tokens = (batch[0].abs() * 3).long().clamp(max=9)
            return {"loss": self.model(tokens, labels=tokens).loss}

    def make_model():
        torch.manual_seed(0)
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=10, n_embd=8, n_layer=2, n_head=2))

    recomputed = ours(Recipe(SGD, parallel=Layout(activation_checkpointing=True)), make_model, kind=Tokens)
    torch.testing.assert_close(whole(recomputed.model), whole(ours(Recipe(SGD), make_model, kind=Tokens).model))


class Contrastive(Task):
    def forward(self, batch):
        own = self.model(batch[0])
        others = all_gather(self.model(batch[0].flip(1)), grad=True)
        labels = all_gather(batch[1])
        return {"loss": -((own @ others.T).log_softmax(1) * (batch[1][:, None] == labels)).sum(1)}


def contrastive_weights():
    return ours(Recipe(SGD), kind=Contrastive).model.state_dict()


def test_a_contrastive_loss_on_uneven_ranks_has_the_gradient_of_one_process():
    for found in on_ranks(3, contrastive_weights):
        torch.testing.assert_close(found, contrastive_weights(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", [partial(torch.optim.AdamW, fused=True), partial(MOMENTUM, fused=True)])
def test_an_optimizer_of_the_tasks_own_goes_on_in_another_memory_format(kind):
    def new_task(memory_format):
        torch.manual_seed(0)
        task = Classify(problem()[0], Recipe(SGD))
        task.conv = nn.Conv2d(2, 3, 2).to(memory_format=memory_format)
        task.own = kind(task.conv.parameters())
        return task

    def update(task):
        task.own.zero_grad()
        task.conv(torch.arange(18.0).view(1, 2, 3, 3).sin()).square().sum().backward()
        task.own.step()

    stayed, moved = new_task(torch.channels_last), new_task(torch.contiguous_format)
    update(stayed)
    moved.load_state_dict(copy.deepcopy(stayed.state_dict()))
    update(stayed)
    update(moved)
    torch.testing.assert_close(moved.conv.weight, stayed.conv.weight)


class SeveralUpdates(Classify):
    """Three updates in an even step, and none in an odd one."""

    def train_step(self, batch):
        for _ in range(3 * (batch.step % 2 == 0)):
            self.learner.update(self.forward, batch)


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
def test_a_scheduler_moves_on_once_a_step_however_many_updates_that_has():
    model, _ = problem()
    optimizer = MOMENTUM(model.parameters())
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, STEPS)

    def update(step, closure):
        for _ in range(3 * (step % 2 == 0)):
            optimizer.step(closure)
        scheduler.step()

    task = ours(Recipe(MOMENTUM, partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=STEPS)), kind=SeveralUpdates)
    torch.testing.assert_close(task.model.state_dict(), plain_loop(model, update))


class RisesToAPlateau(lr_scheduler.LambdaLR):
    def __init__(self, optimizer):
        super().__init__(optimizer, lambda done: min(done + 1, 3))


class ByScore:
    def __init__(self, optimizer):
        self.group = optimizer.param_groups[0]

    def step(self, score):
        self.group["lr"] = score


@pytest.mark.parametrize(("kind", "expected"), [(RisesToAPlateau, 0.2), (ByScore, 0.7)])
def test_a_scheduler_is_known_by_its_type_or_signature_and_not_by_its_name(kind, expected):
    task = Classify(problem()[0], Recipe(SGD, kind))
    for step, batch in islice(batches(), 2):
        task.step(batch)
        task.learner.rates.observe(0.7 * step)
    assert task.learner.lr == pytest.approx(expected)


@pytest.mark.parametrize("is_cosine", [False, True])
@pytest.mark.parametrize("steps_that_set_it", [range(1, 9), [1, 3]])
@pytest.mark.parametrize("new_rate", [lambda rate, step: 0.3 / (step + 1), lambda rate, step: rate / 2])
def test_a_rate_that_the_loop_sets_is_used_and_the_schedule_goes_on_from_it_as_torchs_does(
    is_cosine, steps_that_set_it, new_rate
):
    def set_rate(optimizer, step):
        for group in optimizer.param_groups if step in steps_that_set_it else ():
            group["lr"] = new_rate(group["lr"], step)

    model, _ = problem()
    optimizer = MOMENTUM(model.parameters())
    scheduler = lr_scheduler.CosineAnnealingLR(optimizer, STEPS if is_cosine else math.inf)
    expected = plain_loop(model, lambda step, _: (set_rate(optimizer, step), optimizer.step(), scheduler.step()))
    recipe = Recipe(MOMENTUM, schedules.cosine if is_cosine else schedules.constant, STEPS)
    task = ours(recipe, before_step=lambda task, step: set_rate(task.learner.optimizer, step))
    torch.testing.assert_close(task.model.state_dict(), expected)


@pytest.mark.parametrize("kind", ["StepLR", "ReduceLROnPlateau"])
def test_a_scheduler_that_the_loop_steps_too_stops_the_run_before_the_next_update(kind):
    options = {"step_size": 2} if kind == "StepLR" else {}
    task = Classify(problem()[0], Recipe(SGD, partial(getattr(lr_scheduler, kind), **options)))
    steps = batches()
    task.step(next(steps)[1])
    task.learner.rates.observe(1.0)
    task.learner.scheduler.step(*[1.0] * (kind != "StepLR"))
    for go_on in (task.state_dict, lambda: task.step(next(steps)[1])):
        with pytest.raises(Refusal, match="Remove your own call"):
            go_on()


class ByHand(Classify):
    steps_scheduler = False

    def train_step(self, batch):
        self.learner.optimizer.zero_grad()
        for micro in batch.micros:
            (self.forward(micro.data)["loss"].mean() / len(batch.micros)).backward()
        self.learner.optimizer.step()
        if self.steps_scheduler:
            self.learner.scheduler.step()


def stepped_by_hand(options, steps_scheduler):
    ByHand.steps_scheduler = steps_scheduler
    halving = partial(lr_scheduler.ExponentialLR, gamma=0.5)
    with allowing(["manual_step"] if "exact" in options else []):
        return whole(ours(Recipe(MOMENTUM, halving, clip_norm=0.3, lr_factors={"3": 2}, **options), kind=ByHand).model)


@pytest.mark.parametrize(
    ("ranks", "options", "steps_scheduler"),
    [
        (1, {}, False),
        (1, {}, True),
        (2, {}, False),
        (2, {"exact": True}, False),
        (2, {"parallel": ShardedLayout()}, False),
    ],
)
def test_an_optimizer_that_is_stepped_by_hand_gets_averages_clipping_and_the_schedule(ranks, options, steps_scheduler):
    model, _ = problem()
    optimizer = MOMENTUM([{"params": model[:3].parameters()}, {"params": model[3].parameters(), "lr": 0.2}])
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
    expected = plain_loop(
        model, lambda *_: (nn.utils.clip_grad_norm_(model.parameters(), 0.3), optimizer.step(), scheduler.step())
    )
    for found in on_ranks(ranks, stepped_by_hand, options, steps_scheduler):
        torch.testing.assert_close(found, expected)


class ScalesByHand(Classify):
    unscales = True

    def train_step(self, batch):
        scaler, optimizer = torch.amp.GradScaler("cpu", 8), self.learner.optimizer
        scaler.scale(self.forward(batch.micros[0].data)["loss"].mean()).backward()
        if self.unscales:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        (ByHand, {"precision": "fp16"}, "the loss scaling of precision=fp16"),
        (ByHand, {"skip_nonfinite": True}, "on_nonfinite=skip"),
        (
            type("Late", (ScalesByHand,), {"unscales": False}),
            {"precision": "fp16", "clip_norm": 1},
            "clip_norm, unless",
        ),
        (ScalesByHand, {"precision": "fp16", "clip_norm": 1}, None),
        (ByHand, {"precision": "bf16"}, None),
    ],
)
def test_a_step_by_hand_stops_the_run_only_if_it_bypasses_a_setting(kind, options, words):
    task = kind(problem()[0], Recipe(SGD, **options))
    with pytest.raises(Refusal, match=words) if words else nullcontext():
        task.step(next(batches())[1])
    assert (bits(task.model.state_dict()) == bits(problem()[0].state_dict())) == bool(words)


@pytest.mark.parametrize("options", [{}, {"skip_nonfinite": True}])
def test_sparse_gradients_are_clipped_as_dense_ones_are(options):
    class Looks(Task):
        def forward(self, batch):
            return {"loss": self.model(batch[1] % 2).square()}

    trained = []
    for sparse in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(4, 3, sparse=sparse), nn.Linear(3, 2))
        task = Looks(model, Recipe(SGD, clip_norm=0.01, **options))
        norms = [task.step(batch)["grad_norm"].total for _, batch in batches()]
        trained.append((model.state_dict(), norms))
    torch.testing.assert_close(*trained)


class SamOfThoseWithGradients(Sam):
    @torch.no_grad()
    def step(self, closure):
        trained = [each for group in self.param_groups for each in group["params"] if each.grad is not None]
        shifts = [0.5 * each.grad / nn.utils.get_total_norm([each.grad for each in trained]) for each in trained]
        for parameter, shift in zip(trained, shifts, strict=True):
            parameter += shift
        torch.enable_grad()(closure)()
        for parameter, shift in zip(trained, shifts, strict=True):
            parameter -= shift
        self.base.step()


@pytest.mark.parametrize("kind", [SamOfThoseWithGradients, MOMENTUM, torch.optim.AdamW, torch.optim.Adagrad])
def test_unfreezing_does_not_change_the_algorithm(kind):
    has_momentum = kind in (MOMENTUM, torch.optim.AdamW)
    one_cycle = partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=STEPS, cycle_momentum=has_momentum)
    model = half_frozen()
    optimizer = kind(model.parameters(), lr=0.05)
    scheduler = one_cycle(optimizer)

    def update(step, closure):
        optimizer.step(*[closure] * (kind is SamOfThoseWithGradients))
        scheduler.step()
        model.requires_grad_(True) if step == 2 else None

    recipe = Recipe(partial(kind, lr=0.05), one_cycle, freeze_until=2, frozen_names=["0.weight", "0.bias"])
    torch.testing.assert_close(ours(recipe, half_frozen).model.state_dict(), plain_loop(model, update))


def test_an_optimizer_that_cannot_take_unfrozen_parameters_says_so(caplog):
    ours(Recipe(partial(Lookahead, lr=0.05), freeze_until=2, frozen_names=["0.weight", "0.bias"]), half_frozen)
    assert "Lookahead cannot take more parameters" in caplog.text


def block(frozen=False, adapter=False):
    made = (
        nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.BatchNorm1d(2), nn.Dropout())).requires_grad_(not frozen).eval()
    )
    return made.append(nn.Linear(2, 2)) if adapter else made


def head_only(frozen=True):
    model = nn.Sequential(block(frozen), nn.Linear(2, 2)).eval()
    model[1].train()
    return model


@pytest.mark.parametrize(
    ("make", "resting"),
    [
        (lambda: nn.Sequential(block(frozen=True), nn.Linear(2, 2)), {"0", "0.0", "0.1", "0.1.0", "0.1.1"}),
        (lambda: nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2).eval()), {"1"}),
        (head_only, {"0", "0.0", "0.1", "0.1.0", "0.1.1"}),
        (lambda: head_only(frozen=False), set()),
        (block, set()),
        (lambda: nn.Sequential(block(), nn.Linear(2, 2)), set()),
        (lambda: nn.Sequential(block(frozen=True, adapter=True)), set()),
        (lambda: nn.Sequential(nn.Linear(2, 2).eval(), nn.BatchNorm1d(2).eval()), set()),
    ],
    ids=[
        "frozen backbone",
        "one norm",
        "head only",
        "new head",
        "pretrained",
        "pretrained part",
        "LoRA",
        "layers of a pretrained model",
    ],
)
def test_only_what_was_put_in_eval_mode_on_purpose_stays_so(make, resting):
    model = Classify(make(), Recipe(SGD)).model
    assert {name for name, layer in model.named_modules() if not layer.training} == resting


@pytest.mark.parametrize("kind", [Classify, ByHand])
def test_a_rate_set_by_hand_holds_for_parameters_that_are_unfrozen_later(kind):
    def set_rate(optimizer, step):
        for group in optimizer.param_groups if step == 2 else ():
            group["lr"] = 0.3

    def update(step, _):
        set_rate(optimizer, step)
        optimizer.step()
        model.requires_grad_(True) if step == 2 else None

    def before_step(task, step):
        set_rate(task.learner.optimizer, step)

    model = half_frozen()
    optimizer = MOMENTUM(model.parameters())
    task = ours(Recipe(MOMENTUM, freeze_until=2, frozen_names=["0.weight", "0.bias"]), half_frozen, before_step, kind)
    torch.testing.assert_close(task.model.state_dict(), plain_loop(model, update))


class OwnRate(torch.optim.SGD):
    """As Adafactor can, it has no rate. As AdaHessian does, it differentiates the gradients."""

    is_second_order = True

    def __init__(self, params):
        super().__init__(params)
        self.param_groups[0]["lr"] = None

    def step(self):
        weights = self.param_groups[0]["params"]
        gradients = [weight.grad for weight in weights]
        curvatures = torch.autograd.grad(gradients, weights, list(map(torch.ones_like, weights)))
        for weight, gradient, curvature in zip(weights, gradients, curvatures, strict=True):
            weight.data -= 0.1 * gradient.detach() / (1 + curvature.abs())


@pytest.mark.filterwarnings("ignore:Using backward")
def test_an_optimizer_without_a_rate_and_of_second_order_gives_the_plain_loops_weights():
    (model, data), (plain, _) = problem(), problem()
    task, optimizer = Classify(model, Recipe(OwnRate)), OwnRate(plain.parameters())
    for _, batch in TrainBatches(data, len(data), 3, micro=5).after():
        task.step(batch)
        optimizer.zero_grad()
        nn.functional.cross_entropy(plain(data.tensors[0]), data.tensors[1]).backward(create_graph=True)
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    with pytest.raises(Mistake, match="no schedule or lr_factors can act"):
        Classify(model, Recipe(OwnRate, lr_factors={"*": 2}))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.AdamW, {"weight_decay": 0.3, "betas": (0.5, 0.9), "eps": 1e-3}),
        (torch.optim.Adam, {"weight_decay": 0.3, "maximize": True}),
        (torch.optim.Adam, {"amsgrad": True, "betas": (0.5, 0.5)}),
        (torch.optim.AdamW, {"fused": False}),
    ],
)
def test_adam_gives_the_very_bits_of_its_own_step(kind, options):
    task = ours(Recipe(partial(kind, lr=0.1, **options)))
    model = problem()[0]
    optimizer = kind(model.parameters(), lr=0.1, **{"fused": True} | options)
    assert bits(task.model.state_dict()) == bits(plain_loop(model, lambda *_: optimizer.step()))


@pytest.mark.parametrize("watcher", ["pre hook", "post hook", "global hook", "instance", "class", "profiler"])
def test_whatever_watches_adams_step_sees_each_one(watcher, monkeypatch):
    task, calls = Classify(problem()[0], Recipe(torch.optim.AdamW)), []
    optimizer = task.learner.optimizer

    def counted(function):
        return wraps(function)(lambda *args: calls.append(function(*args)))

    watch = {
        "pre hook": lambda: optimizer.register_step_pre_hook(lambda *_: calls.append(None)),
        "post hook": lambda: optimizer.register_step_post_hook(lambda *_: calls.append(None)),
        "global hook": lambda: register_optimizer_step_pre_hook(lambda *_: calls.append(None)),
        "instance": lambda: nullcontext(monkeypatch.setattr(optimizer, "step", counted(optimizer.step))),
        "class": lambda: nullcontext(monkeypatch.setattr(torch.optim.AdamW, "step", counted(torch.optim.AdamW.step))),
        "profiler": torch.profiler.profile,
    }
    with watch[watcher]() as profile:
        for _, batch in batches():
            task.step(batch)
    if watcher == "profiler":
        calls = [event for event in profile.events() if event.name == "Optimizer.step#AdamW.step"]
    assert len(calls) == STEPS
