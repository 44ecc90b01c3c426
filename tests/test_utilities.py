import math
import os
import random
import sys
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from scaffold import env
from scaffold.files import symlink, write_text
from scaffold.images import denorm, grid, to_uint8
from scaffold.seeding import reseed, set_random_seed
from scaffold.sharding import chunk, interleave, shard

WORD = "hunter2"  # A file that spelled it as a password would be left out of each run's recorded code.


@given(st.integers(0, 40), st.integers(1, 7), st.booleans())
def test_shards_partition_their_input(length, replicas, drop_last):
    shards = [shard(range(length), drop_last, replicas, rank) for rank in range(replicas)]
    kept = length // replicas * replicas if drop_last else length
    assert shards == [[i for i in range(kept) if i % replicas == rank] for rank in range(replicas)]


@given(st.text(max_size=30), st.integers(1, 9))
def test_chunks_start_where_stated_and_join_up_again(text, n):
    pieces = chunk(text, n)
    assert "".join(map("".join, pieces)) == text
    assert [sum(map(len, pieces[:k])) for k in range(n)] == [math.ceil(Fraction(k * len(text), n)) for k in range(n)]


def test_interleave_spreads_the_shorter_through_the_longer():
    assert "".join(interleave("abcde", "12")) == "".join(interleave("12", "abcde")) == "abc1de2"
    assert interleave([], np.arange(2)) == [0, 1]


def test_impossible_divisions_are_errors():
    with pytest.raises(ValueError, match="rank=2"):
        shard([1], num_replicas=2, rank=2)
    with pytest.raises(ValueError, match="n=0"):
        chunk([1], 0)


def test_denorm_clamps_and_leaves_its_input_alone():
    image = torch.tensor([-3.0, -1, 0, 1, 3])
    assert denorm(image).tolist() == denorm(image.numpy()).tolist() == [0, 0, 0.5, 1, 1]
    assert image[0] == -3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_floats_are_clamped_and_rounded(dtype):
    assert to_uint8(torch.tensor([-1, 0.5, 2, math.nan], dtype=dtype)).tolist() == [0, 128, 255, 0]


def test_grid_fills_rows_first():
    sheet = grid([np.full((1, 2), n, np.uint8) for n in (1, 2, 3)], columns=2, padding=0)
    assert sheet[..., 0].tolist() == [[1, 1, 2, 2], [3, 3, 0, 0]]
    padded = grid([np.full((1, 1), n, np.uint8) for n in (1, 2)])
    assert padded[..., 0].tolist() == [[0, 0, 0, 0, 0], [0, 1, 0, 2, 0], [0, 0, 0, 0, 0]]
    assert grid(torch.ones(4, 2, 2, 3)).shape == (7, 7, 3)


def random_numbers():
    return torch.rand(1).item(), np.random.rand(), random.random()


def test_zero_is_a_seed_and_a_random_seed_can_be_reused():
    assert set_random_seed(0) == 0
    expected = torch.rand(1, generator=torch.Generator().manual_seed(0)).item(), np.random.RandomState(0).rand()
    assert random_numbers() == (*expected, random.Random(0).random())
    seed, first = set_random_seed(-1), random_numbers()
    assert (set_random_seed(seed), random_numbers()) == (seed, first)
    assert set_random_seed() != seed


def test_each_key_gives_its_own_numbers_in_all_three_rngs():
    found = []
    for key in [(0, "train", 1), (0, "train", 2), (0, "read", 1), (1, "train", 1), (0, "train", 1)]:
        reseed(*key)
        found += random_numbers()
    assert found[:3] == found[-3:]
    assert len({round(each, 5) for each in found}) == 12


def test_symlink_replaces_a_dangling_link_unless_told_not_to(tmp_path):
    link = tmp_path / "latest"
    symlink("gone", link)
    with pytest.raises(FileExistsError):
        symlink("other", link, overwrite=False)
    symlink(tmp_path, link)
    symlink("new", link)
    assert (str(link.readlink()), list(tmp_path.iterdir())) == ("new", [link])


def test_env_lists_a_broken_install_and_no_secret(tmp_path, monkeypatch):
    (tmp_path / "torchvision.py").write_text("raise SystemError")
    (tmp_path / "torchvision-9.9.dist-info").mkdir()
    (tmp_path / "torchvision-9.9.dist-info/METADATA").write_text("Name: TorchVision\nVersion: 9.9\n")
    (tmp_path / "half_installed-1.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(env, "packages", env.packages.__wrapped__)  # Bypass the cache.
    monkeypatch.setattr(sys, "orig_argv", ["python", f"uri=https://me:{WORD}@example.org/x?token={WORD}"])
    monkeypatch.setenv("SLURM_JWT", "hunter2")
    table = env.collect_env()
    rows = [" ".join(row.split()) for row in table.splitlines()]
    assert {"TorchVision 9.9", f"PyTorch {torch.__version__}", "OMP_NUM_THREADS 1"} <= set(rows)
    assert "hunter2" not in table
    assert "https://example.org/x" in table


def test_gpus_are_grouped_by_model(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_device_name", "ABA".__getitem__)
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 9)
    assert {"GPU 0,2 A", "GPU 1 B"} <= {" ".join(row.split()) for row in env.collect_env().splitlines()}


def test_links_and_files_are_replaced_as_windows_allows(tmp_path, monkeypatch):
    """Windows cannot overwrite a link to a folder, or a file for as long as a reader has it open."""
    reads_left = [2]

    def replace(source, target, original=os.replace):
        reads_left[0] -= 1
        if os.path.isdir(target) or reads_left[0] >= 0:  # noqa: PTH112
            raise PermissionError(13, "Access is denied")
        original(source, target)

    monkeypatch.setattr(os, "replace", replace)
    write_text(tmp_path / "status.json", "{}")
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        symlink(name, tmp_path / "latest")
    assert ((tmp_path / "status.json").read_text(), str((tmp_path / "latest").readlink())) == ("{}", "b")
