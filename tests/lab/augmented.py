"""Digits under albumentations, which holds generators of its own."""

import albumentations as A
import torch

from scaffold.datasets.digits import Digits


class Augmented(torch.utils.data.Dataset):
    def __init__(self, digits):
        self.digits = digits
        blur_or_noise = A.OneOf([A.GaussNoise(std_range=(0.05, 0.1), p=1), A.Blur(3, p=1)], p=0.5)
        self.transform = A.Compose([A.Affine(rotate=(-15, 15), p=0.8), blur_or_noise])

    def __len__(self):
        return len(self.digits)

    def __getitem__(self, index):
        image, label = self.digits[index]
        return torch.from_numpy(self.transform(image=image[0, :, :, None].numpy())["image"]).permute(2, 0, 1), label


def data():
    digits = Digits()
    return {"train": Augmented(digits.train), "val": digits.val}
