import gzip
import hashlib
import struct
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from scaffold.datasets import fashion_mnist
from scaffold.errors import Mistake
from tests.harness import status

DEBIAN = Path("/usr/share/datasets/fashion-mnist")
IMAGES = struct.pack(">4I", 0x803, 6, 28, 28) + b"".join(bytes([51 * n] * 784) for n in range(6))
LABELS = struct.pack(">2I", 0x801, 6) + bytes(range(6))
FIRST = "train-images-idx3-ubyte"


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads into tmp_path/root, from a local server of six-image files in tmp_path."""
    for name in fashion_mnist.SHA256:
        content = IMAGES if "images" in name else LABELS
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress(content))
        monkeypatch.setitem(fashion_mnist.SHA256, name, hashlib.sha256(content).hexdigest())
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield partial(fashion_mnist.FashionMNIST, tmp_path / "root", f"http://127.0.0.1:{server.server_port}", 2, 1)
        server.shutdown()


def test_files_are_downloaded_once_and_read_gzipped_or_not(load, tmp_path, capsys):
    load()
    assert "100%" in capsys.readouterr().err
    for path in (*tmp_path.glob("*.gz"), tmp_path / f"root/{FIRST}.gz"):
        path.unlink()
    (tmp_path / "root" / FIRST).write_bytes(IMAGES)
    data = load()
    assert [(image.shape, image.max().item(), label.item()) for image, label in data.val] == [
        ((1, 28, 28), pytest.approx(0.8), 4),
        ((1, 28, 28), 1, 5),
    ]
    assert (len(data.train), len(data.test), data.train[3][0].shape) == (4, 6, (1, 28, 28))


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        (f"{FIRST}.gz", gzip.compress(IMAGES)[:-20], "set data.url"),
        (f"{FIRST}.gz", gzip.compress(LABELS), "set data.url"),
        (f"{FIRST}.gz", b"<html>", "set data.url"),
        (f"root/{FIRST}", IMAGES[:-1], "Delete it"),
        (f"root/{FIRST}", IMAGES[:-1] + b"x", "Delete it"),
    ],
    ids=range(5),
)
def test_a_bad_file_is_named_and_a_bad_download_is_not_kept(load, tmp_path, name, content, advice):
    (tmp_path / "root").mkdir()
    (tmp_path / name).write_bytes(content)
    with pytest.raises(Mistake, match=f"{FIRST}.* is incomplete or the wrong file.* {advice}"):
        load()
    assert [path.name for path in (tmp_path / "root").iterdir()] == ([FIRST] if name.startswith("root") else [])


@pytest.mark.slow
@pytest.mark.skipif(not DEBIAN.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_the_experiment_learns_from_the_real_files(lab):
    quick = "steps=30", "schedule.warmup=0", "diagnose.eval_batches=3", "batch.size=48"
    lab.train("name=a", f"data.root={DEBIAN}", *quick, preset=["experiment=fashion_mnist"])
    assert status(lab["a"])["metrics"]["test/accuracy"] > 0.5
