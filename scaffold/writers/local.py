"""Metrics, images and text as plain files."""

import os
from pathlib import Path

import imageio.v3 as imageio
import numpy as np

from scaffold.files import StrPath, replacing, strict_json, sync
from scaffold.writers.base import Writer, folder_name


class LocalWriter(Writer):
    """Plain files: `metrics.jsonl`, `images/<tag>/<step>.png` and `text/<tag>/<step>.txt`."""

    def __init__(self, save_dir: StrPath) -> None:
        self.folder = Path(save_dir)
        self.metrics = self.folder / "metrics.jsonl"

    def add_scalars(self, scalars: dict[str, float], step: int) -> None:
        if "step" in scalars:
            raise ValueError('A scalar cannot be tagged "step"; give it a group or another name.')
        if not self.metrics.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
        with self.metrics.open("ab") as file:
            file.write(strict_json({"step": step, **scalars}).encode() + b"\n")

    def add_image(self, tag: str, image: np.ndarray, step: int) -> None:
        with replacing(self._file("images", tag, f"{step:08d}.png")) as path:
            imageio.imwrite(path, image[..., 0] if image.shape[2] == 1 else image, extension=".png")

    def add_text(self, tag: str, text: str, step: int) -> None:
        self._file("text", tag, f"{step:08d}.txt").write_text(text, encoding="utf-8", errors="replace")

    def mark(self) -> int:
        return self.metrics.stat().st_size if self.metrics.exists() else 0

    def sync(self) -> None:
        if self.metrics.exists():
            sync(self.metrics)

    def rewind(self, mark: int, step: int) -> None:
        if self.mark() > mark:
            os.truncate(self.metrics, mark)
        elif self.mark() and self.mark() < mark:  # Someone cut the file short; drop its torn last line.
            os.truncate(self.metrics, self.metrics.read_bytes().rfind(b"\n") + 1)
        for path in (*self.folder.glob("images/**/*.png"), *self.folder.glob("text/**/*.txt")):
            if path.stem.isdecimal() and int(path.stem) > step:
                path.unlink()

    def _file(self, kind: str, tag: str, name: str) -> Path:
        folder = self.folder / kind / folder_name(tag)
        folder.mkdir(parents=True, exist_ok=True)
        return folder / name
