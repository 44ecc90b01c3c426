"""A folder of JPEG files with torchvision's augmentations, read by workers, with gradient accumulation."""

import itertools

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from benchmarks.loops import Timer, endless
from scaffold.models.convnet import ConvNet

SIZE, MICRO, WORKERS, STEPS = 64, 16, 2, 50


def write_photos(root):
    rng = np.random.default_rng(0)
    for number in range(2048):
        path = root / str(number % 10) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(24, 32, 3), dtype=np.uint8)).resize((320, 240)).save(path)


class Photos:
    def __init__(self, root):
        to_float = v2.ToImage(), v2.ToDtype(torch.float32, scale=True)
        self.train = ImageFolder(root, v2.Compose([v2.RandomResizedCrop(64), v2.RandomHorizontalFlip(), *to_float]))
        self.val = Subset(self.train, range(MICRO))


def overrides(root):
    data = "data._target_=benchmarks.jpeg.Photos", f"+data.root={root}", "model={channels:3,size:64,widths:[16,32]}"
    batch = f"batch={{size:{SIZE},micro:{MICRO},workers:{WORKERS}}}"
    return *data, batch, f"steps={STEPS}", "every.log=10", "threads=1", "device=cpu"


def tuned(root):
    torch.set_num_threads(1)
    model = ConvNet(3, 64, 10, [16, 32], 128, 0.2)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    options = {"num_workers": WORKERS, "persistent_workers": True, "prefetch_factor": 4}
    loader = DataLoader(Photos(root).train, MICRO, True, drop_last=True, multiprocessing_context="fork", **options)
    batches, timer = endless(loader), Timer(10)
    for _ in range(STEPS):
        optimizer.zero_grad()
        for images, labels in itertools.islice(batches, SIZE // MICRO):
            loss = cross_entropy(model(images), labels) * (MICRO / SIZE)
            loss.backward()
        optimizer.step()
        timer(loss)
    return timer.result()
