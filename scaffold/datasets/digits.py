"""Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak (1998), CC BY 4.0.

`digits.csv.gz` is the test set of that UCI Machine Learning Repository dataset, as scikit-learn ships it:
https://archive.ics.uci.edu/ml/datasets/Optical+Recognition+of+Handwritten+Digits
"""

from pathlib import Path

import numpy as np
import torch
from torch.utils.data import TensorDataset


class Digits:
    """1,797 images of 1×8×8 in 0..1: 1,197 to train on, and 300 each for validation and test."""

    def __init__(self) -> None:
        rows = np.loadtxt(Path(__file__).with_name("digits.csv.gz"), delimiter=",", dtype=np.int64)
        table = torch.from_numpy(np.random.RandomState(0).permutation(rows))  # one split, whatever the seed
        self.train, self.val, self.test = (
            TensorDataset(part[:, :64].reshape(-1, 1, 8, 8) / 16, part[:, 64].clone())
            for part in table.split([1197, 300, 300])
        )
