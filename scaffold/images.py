"""Convert and arrange images. An image is H×W×C or H×W, has 1, 3 or 4 channels, and holds floats in 0..1 or uint8."""

import math
from collections.abc import Iterable
from typing import TypeVar

import numpy as np
import torch

Image = torch.Tensor | np.ndarray
SameImage = TypeVar("SameImage", torch.Tensor, np.ndarray)
CHANNELS = (1, 3, 4)


def denorm(image: SameImage) -> SameImage:
    """Map values from −1..1 to 0..1, and clamp them to that range."""
    return ((image + 1) / 2).clip(0, 1)


def to_uint8(image: Image) -> np.ndarray:
    """Return a uint8 array of the same shape. Floats are clamped to 0..1, scaled to 0..255 and rounded."""
    if isinstance(image, torch.Tensor):
        if image.is_floating_point():
            image = image.float()  # NumPy has no bfloat16.
        image = image.numpy(force=True)
    if image.dtype == np.uint8:
        return image
    if image.dtype.kind not in "fb":  # float or bool
        raise ValueError(f"An image must hold floats in 0..1 or uint8, but this one holds {image.dtype}.")
    floats = np.nan_to_num(image.astype(np.float32))
    scaled = floats.clip(0, 1) * 255
    return scaled.round().astype(np.uint8)


def pixels(image: Image) -> np.ndarray:
    """Return one image as an H×W×C uint8 array. Raise ValueError if its shape is not that of an image."""
    shape = tuple(image.shape)
    if len(shape) == 2:
        return to_uint8(image)[..., None]
    if len(shape) == 3 and shape[2] in CHANNELS:
        return to_uint8(image)
    if len(shape) == 3 and shape[0] in CHANNELS:
        raise ValueError(f"An image of shape {shape} looks channels-first; pass image.permute(1, 2, 0).")
    raise ValueError(f"An image must be H×W, or H×W×C with 1, 3 or 4 channels, but this one has shape {shape}.")


def grid(images: Iterable[Image], columns: int | None = None, padding: int = 1) -> np.ndarray:
    """Arrange equally sized images in rows on a black background, and return one H×W×C uint8 image.

    By default, the grid has about as many columns as rows.
    """
    tiles = np.stack([pixels(image) for image in images])
    count, height, width, channels = tiles.shape
    columns = columns or math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)

    # A cell is a tile with the padding above it and to its left. The sheet adds the last padding below and right.
    cell_height = height + padding
    cell_width = width + padding
    sheet = np.zeros((rows * cell_height + padding, columns * cell_width + padding, channels), np.uint8)
    for index, tile in enumerate(tiles):
        row, column = divmod(index, columns)
        top = row * cell_height + padding
        left = column * cell_width + padding
        sheet[top : top + height, left : left + width] = tile
    return sheet
