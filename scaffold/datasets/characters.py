"""Load any text file for a character-level language model."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.data import TensorDataset

from scaffold.errors import Mistake

PADDING = -100  # cross_entropy ignores this target.
BYTE_ORDER_MARK = "\ufeff"


class Characters:
    """Each sample is a pair: `context` characters of a text file, and the character that follows each of them.

    The last `val_share` of the text is held out for validation.
    """

    def __init__(self, path: str, context: int, encoding: str = "utf-8", val_share: float = 0.1) -> None:
        text = _read_text(path, encoding)

        # A character's token is its index in the sorted alphabet. UTF-32 gives NumPy one integer for each character.
        code_points = np.frombuffer(text.encode("utf-32-le"), dtype="<u4")
        distinct_code_points, tokens = np.unique(code_points, return_inverse=True)
        self.alphabet = "".join(map(chr, distinct_code_points))
        self.vocabulary = len(self.alphabet)
        self.context = context

        train_length = int(len(tokens) * (1 - val_share))
        train_tokens = torch.from_numpy(tokens[:train_length])
        val_tokens = torch.from_numpy(tokens[train_length:])
        if len(train_tokens) <= context or len(val_tokens) < 2:
            raise Mistake(
                f"{path} has {len(text)} characters: too few for data.context={context} and a validation split."
            )

        # Training uses every window of `context` characters, so the windows overlap.
        train_inputs = train_tokens[:-1].unfold(0, size=context, step=1)
        train_targets = train_tokens[1:].unfold(0, size=context, step=1)
        self.train = TensorDataset(train_inputs, train_targets)

        # Validation predicts every character exactly once.
        val_inputs = _split_into_rows(val_tokens[:-1], context, pad_value=0)
        val_targets = _split_into_rows(val_tokens[1:], context, pad_value=PADDING)
        self.val = TensorDataset(val_inputs, val_targets)


def _read_text(path: str, encoding: str) -> str:
    try:
        text = Path(path).expanduser().read_text(encoding)
    except (UnicodeError, LookupError) as error:
        raise Mistake(f"{path} cannot be read as {encoding}; set data.encoding, such as cp1252 or utf-16.") from error
    except OSError as error:
        raise Mistake(f"data.path={path}: {error.strerror}.") from error
    if "\0" in text:
        raise Mistake(f"{path} holds NUL characters, so it is not {encoding} text; set data.encoding.")
    return text.removeprefix(BYTE_ORDER_MARK)


def _split_into_rows(tokens: Tensor, length: int, pad_value: int) -> Tensor:
    """Split the tokens into rows of `length`, and fill up the last row with `pad_value`."""
    missing = -len(tokens) % length
    padded = pad(tokens, (0, missing), value=pad_value)
    return padded.view(-1, length)
