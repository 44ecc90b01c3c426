"""A Hugging Face IterableDataset."""

import datasets
import datasets_in_use
from torch.utils.data import default_collate


def collate(rows):
    return default_collate([datasets_in_use.point(row["n"]) for row in rows])


def shuffled(**_):
    rows = datasets.Dataset.from_dict({"n": range(200)}).to_iterable_dataset(4)
    return {"train": rows.shuffle(seed=0, buffer_size=20), "val": rows, "collate_fn": collate}
