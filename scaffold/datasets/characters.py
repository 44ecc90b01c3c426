"""Any text file, character by character."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.data import TensorDataset

from scaffold.errors import Mistake

PADDING = -100  # the target that cross_entropy ignores


class Characters:
    """A text file as (characters, next characters). The last `val_share` of it is for validation."""

    def __init__(self, path: str, context: int, encoding: str = "utf-8", val_share: float = 0.1) -> None:
        try:
            text = Path(path).expanduser().read_text(encoding).removeprefix("\ufeff")
        except (UnicodeError, LookupError) as error:
            raise Mistake(
                f"{path} cannot be read as {encoding}; set data.encoding, such as cp1252 or utf-16."
            ) from error
        except OSError as error:
            raise Mistake(f"data.path={path}: {error.strerror}.") from error
        if "\0" in text:
            raise Mistake(f"{path} holds NUL characters, so it is not {encoding} text; set data.encoding.")
        code_points, tokens = np.unique(np.frombuffer(text.encode("utf-32-le"), "<u4"), return_inverse=True)
        self.alphabet = "".join(map(chr, code_points))
        self.vocabulary = len(self.alphabet)
        self.context = context
        cut = int(len(tokens) * (1 - val_share))
        train = torch.from_numpy(tokens[:cut])
        val = torch.from_numpy(tokens[cut:])
        if len(train) <= context or len(val) < 2:
            raise Mistake(
                f"{path} has {len(text)} characters: too few for data.context={context} and a validation split."
            )
        self.train = TensorDataset(train[:-1].unfold(0, context, 1), train[1:].unfold(0, context, 1))  # every window
        self.val = TensorDataset(_rows(val[:-1], context, 0), _rows(val[1:], context, PADDING))  # every character once


def _rows(tokens: Tensor, length: int, filler: int) -> Tensor:
    return pad(tokens, (0, -len(tokens) % length), value=filler).view(-1, length)
