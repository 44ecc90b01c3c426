import math
import time

import pytest
import torch

from scaffold.distributed import all_gather, barrier, is_main, main_first, main_only, rank, reduce_scalars, world_size
from scaffold.distributed.collectives import all_gather_small_object
from scaffold.sharding import shard
from scaffold.writers import LocalWriter, TensorboardWriter, Writers
from tests.harness import on_ranks


@main_only
class Speaker:
    def say(self):
        return "said"

    @staticmethod
    def shout():
        return "shouted"

    def _private(self):
        return "private"


def error_of(function, *arguments):
    with pytest.raises(ValueError, match=r"differ|has") as caught:
        function(*arguments)
    return str(caught.value)


def exercise(folder):
    r = rank()
    with main_first():
        if is_main():
            time.sleep(0.2)
            (folder / "download").touch()
        downloaded = (folder / "download").exists()
    with Writers([LocalWriter(folder / f"w{r}"), TensorboardWriter(folder / f"w{r}")]) as writers:
        writers.write_scalar("x", 1, 1)
    LocalWriter(folder / f"w{r}").write_image("x", torch.ones(2, 2), 1)
    barrier()
    values = {"a": r, "b": torch.tensor(2.0 * r), "c": torch.tensor([r, 1])}
    gathered = all_gather({"x": torch.full((r, 2), r), "names": ["n"] * r, "loss": torch.tensor(r)})
    return {
        "who": (r, world_size(), downloaded, shard(range(7))),
        "spoke": (Speaker().say(), Speaker.shout(), Speaker()._private(), main_only(lambda: 1)()),
        "mean": reduce_scalars(dict(reversed(values.items())) if r else values),
        "weighted": reduce_scalars({"a": r or math.nan}, weight=r),
        "many": reduce_scalars({str(i): i for i in range(600)}, "sum"),
        "gathered": (gathered["x"].tolist(), gathered["names"], gathered["loss"].tolist()),
        "errors": [
            error_of(reduce_scalars, {"a" if r else "b": 1}),
            error_of(reduce_scalars, dict.fromkeys(map(str, range(r * 300)), 1)),
            error_of(reduce_scalars, {"a": torch.ones(r + 1)}),
            error_of(all_gather, {"x": torch.ones(1, r)}),
            error_of(all_gather, {r: 1}),
        ],
    }


def test_collectives_on_three_processes(tmp_path):
    results = on_ranks(3, exercise, tmp_path)
    for r, result in enumerate(results):
        assert result["who"] == (r, 3, True, list(range(r, 7, 3)))
        assert result["spoke"] == ((None, None, "private", None) if r else ("said", "shouted", "private", 1))
        assert (result["mean"]["a"], result["mean"]["b"], result["mean"]["c"].tolist()) == (1, 2, [1, 1])
        assert result["weighted"] == {"a": 5 / 3}
        assert result["many"] == {str(i): 3 * i for i in range(600)}
        assert result["gathered"] == ([[1, 1], [2, 2], [2, 2]], ["n"] * 3, [0, 1, 2])
        assert result["errors"] == results[0]["errors"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["download", "w0"]


def test_they_work_with_no_process_group():
    with main_first():
        barrier()
    assert (rank(), world_size(), Speaker().say()) == (0, 1, "said")
    assert reduce_scalars({"a": torch.tensor(2)}, weight=3) == {"a": 2.0}
    assert all_gather({"x": torch.ones(2)})["x"].tolist() == [1, 1]


def gather_small_and_large():

    own = rank()
    return all_gather_small_object({"rank": own}), all_gather_small_object("x" * 5000 * own)


def test_small_objects_are_gathered_also_if_one_ranks_is_not_small():
    assert on_ranks(2, gather_small_and_large) == [([{"rank": 0}, {"rank": 1}], ["", "x" * 5000])] * 2
