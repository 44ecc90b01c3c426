"""Fashion-MNIST, by Han Xiao, Kashif Rasul and Roland Vollgraf (Zalando Research, 2017), MIT licence."""

import gzip
import hashlib
import random
import shutil
import zlib
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.data import Dataset, TensorDataset
from tqdm import tqdm

from scaffold.distributed import main_first
from scaffold.errors import Mistake
from scaffold.files import replacing

# Of the unzipped files, since distributors zip them anew.
SHA256 = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}


class FashionMNIST:
    """Images of 1×28×28 in 0..1. The last `val_size` training images are held out for validation."""

    def __init__(self, root: str, url: str, val_size: int, shift: int) -> None:
        with main_first():
            images, labels, test_images, test_labels = (_load(Path(root).expanduser(), name, url) for name in SHA256)
        if not 0 < val_size < len(images):
            raise Mistake(f"data.val_size={val_size} must be between 1 and {len(images) - 1}.")
        self.train = Augmented(images[:-val_size], labels[:-val_size], shift)
        self.val = TensorDataset(images[-val_size:], labels[-val_size:])
        self.test = TensorDataset(test_images, test_labels)


class Augmented(Dataset):
    """Mirrors half of the images, and moves each by up to `shift` pixels."""

    def __init__(self, images: Tensor, labels: Tensor, shift: int) -> None:
        self.padded = pad(images, [shift] * 4)
        self.labels = labels
        self.shift = shift

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        top = random.randint(0, 2 * self.shift)
        left = random.randint(0, 2 * self.shift)
        image = self.padded[index, :, top : top + 28, left : left + 28]
        return image.flip(2) if random.random() < 0.5 else image, self.labels[index]


def _load(root: Path, name: str, url: str) -> Tensor:
    zipped = root / f"{name}.gz"
    if not (root / name).exists() and not zipped.exists():
        _download(f"{url.rstrip('/')}/{zipped.name}", zipped, name)
    path = root / name if (root / name).exists() else zipped
    data = _verified(path.read_bytes(), name, f"{path} (delete it to download it again)", path == zipped)
    if "labels" in name:
        return torch.tensor(np.frombuffer(data, np.uint8, offset=8)).long()
    return torch.tensor(np.frombuffer(data, np.uint8, offset=16)).view(-1, 1, 28, 28) / 255


def _download(url: str, path: Path, name: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial, urlopen(url, timeout=60) as response:
            with partial.open("wb") as file, tqdm.wrapattr(file, "write", response.length, desc=path.name) as counted:
                shutil.copyfileobj(response, counted)
            _verified(partial.read_bytes(), name, url, zipped=True)
    except (OSError, HTTPException) as error:
        raise Mistake(
            f"{path} is missing, and {url} could not be fetched: {error}. Set data.root or data.url."
        ) from error


def _verified(data: bytes, name: str, source: str, zipped: bool) -> bytes:
    try:
        data = gzip.decompress(data) if zipped else data
    except EOFError as error:
        raise Mistake(f"{source} is cut off.") from error
    except (gzip.BadGzipFile, zlib.error) as error:
        raise Mistake(f"{source} is the wrong file: it is not sound gzip.") from error
    if hashlib.sha256(data).hexdigest() == SHA256[name]:
        return data
    if _is_cut_off(data, name):
        raise Mistake(f"{source} is cut off.")
    raise Mistake(f"{source} is the wrong file: its checksum is not that of {name}.")


def _is_cut_off(data: bytes, name: str) -> bool:
    """Whether the data begins as the right kind of idx file, but holds fewer samples than its header says."""
    dimensions = 1 if "labels" in name else 3
    sample_bytes = 1 if "labels" in name else 28 * 28
    header_bytes = 4 + 4 * dimensions
    samples = int.from_bytes(data[4:8])
    return data[:4] == bytes([0, 0, 8, dimensions]) and len(data) < header_bytes + samples * sample_bytes
