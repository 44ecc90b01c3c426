"""Images are H×W×C or H×W, with 1, 3 or 4 channels: floats in 0..1, or uint8."""

import math
from collections.abc import Iterable
from typing import TypeVar

import numpy as np
import torch

Image = torch.Tensor | np.ndarray
SameImage = TypeVar("SameImage", torch.Tensor, np.ndarray)
CHANNELS = (1, 3, 4)


def denorm(image: SameImage) -> SameImage:
    """Map −1..1 to 0..1, clamped."""
    return ((image + 1) / 2).clip(0, 1)


def to_uint8(image: Image) -> np.ndarray:
    """Floats are clamped to 0..1, scaled and rounded; uint8 stays as it is. The shape is kept."""
    if isinstance(image, torch.Tensor):
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
    if image.dtype == np.uint8:
        return image
    if image.dtype.kind not in "fb":
        raise ValueError(f"An image holds floats in 0..1 or uint8, not {image.dtype}.")
    return (np.nan_to_num(image.astype(np.float32)).clip(0, 1) * 255).round().astype(np.uint8)


def pixels(image: Image) -> np.ndarray:
    """One image as H×W×C uint8."""
    shape = tuple(image.shape)
    if len(shape) == 2:
        return to_uint8(image)[..., None]
    if len(shape) == 3 and shape[2] in CHANNELS:
        return to_uint8(image)
    if len(shape) == 3 and shape[0] in CHANNELS:
        raise ValueError(f"An image of shape {shape} looks channels-first; pass image.permute(1, 2, 0).")
    raise ValueError(f"An image is H×W, or H×W×C with 1, 3 or 4 channels, not {shape}.")


def grid(images: Iterable[Image], columns: int | None = None, padding: int = 1) -> np.ndarray:
    """Lay images of one size out in rows, on black, as one H×W×C uint8 image; about square by default."""
    tiles = np.stack([pixels(image) for image in images])
    count, height, width, channels = tiles.shape
    columns = columns or math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    # Each tile gets the border above it and to its left. The sheet then gets the last one below and to its right.
    tiles = np.pad(tiles, [(0, rows * columns - count), (padding, 0), (padding, 0), (0, 0)])
    sheet = tiles.reshape(rows, columns, height + padding, width + padding, channels).swapaxes(1, 2)
    sheet = sheet.reshape(rows * (height + padding), -1, channels)
    return np.pad(sheet, [(0, padding), (0, padding), (0, 0)])
