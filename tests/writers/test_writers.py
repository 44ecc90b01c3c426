import math

import imageio.v3 as imageio
import numpy as np
import pytest
import torch

from scaffold.writers import ConsoleWriter, LocalWriter, TensorboardWriter, Writer, Writers
from tests.harness import charted, events, logged


@pytest.fixture
def writers(tmp_path):
    with Writers([LocalWriter(tmp_path), TensorboardWriter(tmp_path / "tensorboard"), ConsoleWriter()]) as each:
        yield each


def test_a_tag_is_group_prefix_and_name_in_every_writer(writers, tmp_path, capsys):
    writers.write_scalar("loss", torch.tensor([0.5], requires_grad=True), 1, group="val", prefix="ema_")
    writers.write_scalar_dict({"a": np.float32(1), "b": 2}, 2, prefix="x")
    assert logged(tmp_path) == charted(tmp_path) == [(1, "val/ema_loss", 0.5), (2, "xa", 1), (2, "xb", 2)]
    assert capsys.readouterr().out == "step 1  val/ema_loss 0.5\nstep 2  xa 1  xb 2\n"


def test_nan_is_written_as_strict_json(writers, tmp_path):
    writers.write_scalar_dict({"a": math.nan, "b": -math.inf}, 1)
    assert logged(tmp_path) == [(1, "a", None), (1, "b", None)]


@pytest.mark.parametrize("shape", [(5, 6), (5, 6, 1), (5, 6, 3), (5, 6, 4)])
@pytest.mark.parametrize(("value", "dtype"), [(0.5, torch.float32), (0.5, torch.bfloat16), (128, torch.uint8)])
def test_mid_grey_is_128_in_every_writer(writers, tmp_path, shape, value, dtype):
    writers.write_image("grey", torch.full(shape, value, dtype=dtype), 3)
    in_events = events(tmp_path / "tensorboard").Images("grey")[0].encoded_image_string
    for image in map(imageio.imread, (tmp_path / "images/grey/00000003.png", in_events)):
        assert (image.shape[:2], np.unique(image).tolist()) == ((5, 6), [128])


def test_a_channels_first_image_is_named_as_such(writers):
    with pytest.raises(ValueError, match="channels-first"):
        writers.write_image("x", torch.zeros(3, 8, 8), 1)


def test_names_stay_inside_the_folder_and_apart(tmp_path):
    names = ["../../up", "/root", "..", "a b", "a_b", "a\\..\\b", "x" * 400]
    for name in names:
        LocalWriter(tmp_path / "a/b/run").write_image(name, np.zeros((2, 2)), 1)
    files = list(tmp_path.rglob("*.png"))
    assert len(files) == len(names)
    assert all(path.resolve().is_relative_to(tmp_path / "a/b/run/images") for path in files)


def test_text_stays_text(writers, tmp_path, capsys):
    writers.write_text("sample", "# é <b>\n\x1b[2J", 1)
    assert (tmp_path / "text/sample/00000001.txt").read_text("utf-8") == "# é <b>\n\x1b[2J"
    shown = events(tmp_path / "tensorboard").Tensors("sample/text_summary")[0].tensor_proto.string_val[0]
    assert shown.decode().startswith("    # é <b>\n")
    assert "\x1b" not in capsys.readouterr().out


def test_a_subclass_gets_every_scalar_as_a_tagged_float_in_add_scalars():
    seen = []

    class Mine(Writer):
        def add_scalars(self, scalars, step):
            seen.append((step, scalars))

    writers = Writers([Mine()])
    writers.write_scalar_dict({"a": 1, "b": torch.tensor(2)}, 1, "train")
    writers.write_scalar_dict({}, 2)
    writers.write_scalar("c", np.float32(3), step=3, prefix="ema_")
    assert repr(seen) == repr([(1, {"train/a": 1.0, "train/b": 2.0}), (3, {"ema_c": 3.0})])


def test_only_an_essential_writers_error_is_raised(tmp_path, caplog):
    class Offline(Writer):
        def add_scalars(self, scalars, step):
            raise ConnectionError("no route")

    with pytest.raises(ConnectionError):
        Writers([Offline()]).write_scalar("a", 1, 1)
    Offline.essential = False
    writers = Writers([Offline(), LocalWriter(tmp_path)])
    writers.write_scalar("a", 1, 1)
    writers.write_scalar("a", 2, 2)
    assert logged(tmp_path) == [(1, "a", 1), (2, "a", 2)]
    assert caplog.text.count("no route") == 1
