"""Load the Optical Recognition of Handwritten Digits dataset, by E. Alpaydin and C. Kaynak (1998), CC BY 4.0.

`digits.csv.gz` is the test set of that UCI Machine Learning Repository dataset, as scikit-learn ships it:
https://archive.ics.uci.edu/ml/datasets/Optical+Recognition+of+Handwritten+Digits
"""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset


class Digits:
    """The 1,797 images are 1×8×8 with values in 0..1: 1,197 for training, 300 for validation and 300 for testing."""

    def __init__(self) -> None:
        path = Path(__file__).with_name("digits.csv.gz")
        rows = np.loadtxt(path, delimiter=",", dtype=np.int64)
        # A fixed seed gives every run the same split, whatever the run's own seed is.
        shuffled = np.random.RandomState(0).permutation(rows)
        train_rows, val_rows, test_rows = torch.from_numpy(shuffled).split([1197, 300, 300])
        self.train = _to_dataset(train_rows)
        self.val = _to_dataset(val_rows)
        self.test = _to_dataset(test_rows)


def _to_dataset(rows: Tensor) -> TensorDataset:
    """Turn rows of 64 pixels in 0..16 and a label into a dataset of (image, label) pairs."""
    images = rows[:, :64].reshape(-1, 1, 8, 8) / 16
    labels = rows[:, 64].clone()
    return TensorDataset(images, labels)
