"""The resolved config is read-only, and declarations decide whether `2ep` is a length. An epoch has 6 steps here."""

from pathlib import Path
from typing import Any, Literal

import pytest
import torch
from omegaconf import OmegaConf
from omegaconf.errors import ReadonlyConfigError

from scaffold.building.build import build
from scaffold.building.data import build_source
from scaffold.config.check import OwnKeys, checked, for_one_process
from scaffold.config.resolve import as_written, resolve_lengths, with_pins, with_stand_in_lengths
from scaffold.errors import Mistake
from scaffold.training import Task

TASK = f"task._target_={__name__}.Recording"


class Recording(Task):
    def __init__(
        self,
        model,
        recipe,
        count: int = 0,
        optional: int | None = None,
        quoted: "int | None" = None,
        real: float = 0.0,
        counts: list[int] = (),
        by_name: dict[str, int] | None = None,
        int_default=0,
        text: str = "",
        literal: Literal["2ep"] = "2ep",
        path: Path | None = None,
        texts: dict[str, str] | None = None,
        str_default="base",
        bare=None,
        anything: Any = None,
        options: dict[str, Any] | None = None,
        **kwargs,
    ):
        super().__init__(model, recipe)


def own_schedule(step, steps, warmup, hold=None, label: str = ""):
    return 1.0


def test_building_returns_a_read_only_config_and_does_not_change_its_argument(lab_config):
    stages = "batch.stages=[{from_step: 1ep, size: 72}]"  # The 3 epochs after the first have 2 steps each.
    config = lab_config("steps=null", "epochs=4", stages, "every.log=50%", "schedule.warmup=2ep")
    OmegaConf.set_readonly(config, False)
    before = as_written(config)
    source = build_source(config)
    source.val = None
    resolved = build(config, torch.device("cpu"), source).config
    assert as_written(config) == before
    assert (resolved.steps, resolved.every.log, resolved.schedule.warmup) == (12, 6, 8)
    assert resolved.batch.stages == [{"from_step": 7, "size": 72}]
    assert resolved.monitor.metric is None
    for key in ("steps", "monitor.metric", "batch.stages.0.size"):
        with pytest.raises(ReadonlyConfigError):
            OmegaConf.update(resolved, key, 1)


def test_the_functions_that_edit_a_config_return_writable_copies(lab_config):
    config = lab_config("every.log=1ep")
    copies = with_pins(config, {}), for_one_process(config), with_stand_in_lengths(config)
    for copied in (*copies, checked(config, OwnKeys(), processes=1)):
        copied.batch.size = 1
    assert (config.batch.size, config.every.log) == (24, "1ep")


def test_an_arguments_annotation_or_else_its_default_decides(lab_config, built):
    counts = ("count", "optional", "quoted", "real", "int_default")
    texts = ("text", "literal", "path", "str_default")
    containers = "task.counts=[1ep,2ep]", "task.by_name={a: 2ep}", "task.texts={a: 2ep}"
    task = built(lab_config(TASK, *containers, *(f"task.{name}=2ep" for name in counts + texts))).config.task
    assert [task[name] for name in counts] == [12] * len(counts)
    assert [task[name] for name in texts] == ["2ep"] * len(texts)
    assert (task.counts, task.by_name, task.texts) == ([6, 12], {"a": 12}, {"a": "2ep"})


def test_a_nested_target_has_its_own_signature(lab_config, built):
    nested = f"task.bare={{_target_: {__name__}.Recording, _partial_: true, count: 2ep, text: 2ep}}"
    arguments = built(lab_config(TASK, nested)).config.task.bare
    assert (arguments.count, arguments.text) == (12, "2ep")


def test_any_schedule_counts_steps_without_annotations(lab_config, built):
    config = OmegaConf.create(as_written(lab_config()))
    config.schedule = {"_target_": f"{__name__}.own_schedule", "warmup": "25%", "hold": ["2ep"], "label": "2ep"}
    schedule = built(config).config.schedule
    assert (schedule.warmup, schedule.hold, schedule.label) == (5, [12], "2ep")


def test_the_keys_that_refer_to_an_own_key_decide_what_it_is(lab_config, built):
    own = "a=1ep", "b=${a}", "c=2ep", "d=3ep", "share=10%"
    readers = "schedule.warmup=${b}", "task.text=${c}", "every.d=${d}", "task.other=4ep", "every.other=${task.other}"
    config = built(lab_config(TASK, *own, *readers), own_keys=("a", "b", "c", "d", "share", "every")).config
    assert (config.a, config.schedule.warmup, config.task.text, config.d) == (6, 6, "2ep", 18)
    assert (config.share, config.task.other) == ("10%", 24)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("task.bare=2ep", "task.bare=2ep could be .* Annotate the argument `bare` of .*Recording as int or str"),
        ("task.anything=2ep", "Annotate the argument `anything`"),
        ("task.options.warmup=2ep", "task.options.warmup=2ep .* Annotate the argument `options`"),
        ("task.in_kwargs=2ep", "Annotate the argument `in_kwargs`"),
        ("mine=2ep task.bare=${mine} task.text=${mine}", "mine=2ep .* Annotate the argument `bare`"),
        ("mine=2ep name=run_${mine}", r"mine=2ep .* add `mine: \$\{mine\}` under `every:`"),
        ("model.widht=2ep", "Did you mean width"),
    ],
)
def test_an_undeclared_length_is_an_error_with_a_remedy(lab_config, args, message):
    with pytest.raises(Mistake, match=message):
        checked(lab_config(TASK, *args.split()), OwnKeys(sections={"mine"}), processes=1)


def test_a_stored_run_with_an_undeclared_length_loads_with_the_meaning_that_it_had(lab_config):
    """`load_model` resolves a stored config without checking it."""
    config = resolve_lengths(lab_config(TASK, "task.bare=2ep", "mine=3ep"), lambda epochs: 6 * epochs)
    assert (config.task.bare, config.mine) == (12, 18)
