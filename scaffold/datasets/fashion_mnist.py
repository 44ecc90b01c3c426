"""Load Fashion-MNIST, by Han Xiao, Kashif Rasul and Roland Vollgraf (Zalando Research, 2017), MIT licence."""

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

# These are the checksums of the uncompressed files, because each distributor compresses them differently.
SHA256 = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}


class FashionMNIST:
    """The images are 1×28×28 with values in 0..1. The last `val_size` training images are held out for validation.

    Files that are missing in the folder `root` are downloaded from `url`.
    """

    def __init__(self, root: str, url: str, val_size: int, shift: int) -> None:
        folder = Path(root).expanduser()
        with main_first():  # Rank 0 downloads the files, and the other ranks then find them.
            images = _load_images(folder, "train-images-idx3-ubyte", url)
            labels = _load_labels(folder, "train-labels-idx1-ubyte", url)
            test_images = _load_images(folder, "t10k-images-idx3-ubyte", url)
            test_labels = _load_labels(folder, "t10k-labels-idx1-ubyte", url)
        if not 0 < val_size < len(images):
            raise Mistake(f"data.val_size={val_size} must be between 1 and {len(images) - 1}.")
        self.train = Augmented(images[:-val_size], labels[:-val_size], shift)
        self.val = TensorDataset(images[-val_size:], labels[-val_size:])
        self.test = TensorDataset(test_images, test_labels)


class Augmented(Dataset):
    """This dataset moves each image at random by up to `shift` pixels, and flips half of the images horizontally."""

    def __init__(self, images: Tensor, labels: Tensor, shift: int) -> None:
        self.padded = pad(images, [shift] * 4)
        self.labels = labels
        self.shift = shift

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        # The library seeds the global RNGs before it reads each micro-batch, so this augmentation is reproducible.
        top = random.randint(0, 2 * self.shift)
        left = random.randint(0, 2 * self.shift)
        image = self.padded[index, :, top : top + 28, left : left + 28]
        if random.random() < 0.5:
            image = image.flip(2)
        return image, self.labels[index]


def _load_images(folder: Path, name: str, url: str) -> Tensor:
    data = _read_file(folder, name, url)
    pixels = np.frombuffer(data, np.uint8, offset=16)  # The header has 16 bytes.
    return torch.tensor(pixels).view(-1, 1, 28, 28) / 255


def _load_labels(folder: Path, name: str, url: str) -> Tensor:
    data = _read_file(folder, name, url)
    labels = np.frombuffer(data, np.uint8, offset=8)  # The header has 8 bytes.
    return torch.tensor(labels).long()


def _read_file(folder: Path, name: str, url: str) -> bytes:
    """Return the uncompressed bytes of the file `name` or `name.gz`. Download the latter if neither exists."""
    path = folder / name
    if path.exists():
        data = path.read_bytes()
    else:
        path = folder / f"{name}.gz"
        if not path.exists():
            _download(f"{url.rstrip('/')}/{path.name}", path, name)
        data = _decompress(path)
    _verify_checksum(data, name, source=str(path), advice="Delete it to download it again.")
    return data


def _download(url: str, path: Path, name: str) -> None:
    """Download a gzip file. It appears at `path` only once it is complete and has the checksum of `name`."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as temporary, urlopen(url, timeout=60) as response:
            with (
                temporary.open("wb") as file,
                tqdm.wrapattr(file, "write", response.length, desc=path.name) as file_with_progress_bar,
            ):
                shutil.copyfileobj(response, file_with_progress_bar)
            _verify_checksum(_decompress(temporary), name, source=url, advice="Try again, or set data.url.")
    except (OSError, HTTPException) as error:
        raise Mistake(
            f"{path} is missing, and {url} could not be downloaded: {error}. Set data.root or data.url."
        ) from error


def _decompress(path: Path) -> bytes:
    """Return the contents of a gzip file. A damaged file gives no bytes, so that it fails the checksum."""
    try:
        return gzip.decompress(path.read_bytes())
    except (EOFError, gzip.BadGzipFile, zlib.error):
        return b""


def _verify_checksum(data: bytes, name: str, source: str, advice: str) -> None:
    if hashlib.sha256(data).hexdigest() != SHA256[name]:
        raise Mistake(f"{source} is incomplete or the wrong file: it does not have the checksum of {name}. {advice}")
