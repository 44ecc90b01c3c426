"""Sorts the results of an evaluation into numbers, images and text."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from scaffold.errors import Mistake
from scaffold.images import CHANNELS, pixels
from scaffold.nested import to_numpy


def numbers_in(results: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    """Return the results that are numbers. A vector or a table gives one for each cell, as in `recall/3`."""
    numbers: dict[str, float] = {}
    for name, value in results.items():
        if isinstance(value, str) or _is_image(value):
            continue
        try:
            for index, cell in np.ndenumerate(to_numpy(value)):
                key = "/".join([prefix + name, *map(str, index)])
                numbers[key] = float(cell)
        except (TypeError, ValueError):
            kind = type(value).__name__
            raise Mistake(f"The task's result {name!r} is a {kind}, not a number, an image or text.") from None
    return numbers


def images_in(results: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Return the results that are images, as H×W×C uint8. The task may give each as H×W, H×W×C or C×H×W."""
    images = {}
    for name, value in results.items():
        if not _is_image(value):
            continue
        shape = tuple(value.shape)
        is_channels_first = len(shape) == 3 and shape[0] in CHANNELS and shape[2] not in CHANNELS
        if is_channels_first:
            value = np.moveaxis(to_numpy(value), 0, 2)
        try:
            images[name] = pixels(value)
        except ValueError:
            raise Mistake(
                f"The task's image {name!r} has shape {shape}. It must be H×W, H×W×C or C×H×W with 1, 3 or 4 "
                "channels; scaffold.images.grid combines several into one."
            ) from None
    return images


def _is_image(result: Any) -> bool:
    """A table of integers other than uint8, such as a confusion matrix of counts, is not an image."""
    if not isinstance(result, torch.Tensor | np.ndarray) or result.ndim < 2:
        return False
    dtype = str(result.dtype)
    return "uint8" in dtype or "int" not in dtype
