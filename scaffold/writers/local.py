"""Write metrics, images and text as plain files."""

import os
import re
from pathlib import Path

import imageio.v3 as imageio
import numpy as np

from scaffold.files import StrPath, replacing, strict_json, sync
from scaffold.writers.base import Writer, folder_name


class LocalWriter(Writer):
    """This writer saves `metrics.jsonl`, `images/<tag>/<step>.png` and `text/<tag>/<step>.txt` in `save_dir`."""

    def __init__(self, save_dir: StrPath) -> None:
        self.folder = Path(save_dir)
        self.metrics = self.folder / "metrics.jsonl"

    def add_scalars(self, scalars: dict[str, float], step: int) -> None:
        """Append one line to `metrics.jsonl`."""
        if "step" in scalars:
            raise ValueError('A scalar cannot be tagged "step"; give it a group or another name.')
        if not self.metrics.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
        line = strict_json({"step": step, **scalars}) + "\n"
        with self.metrics.open("ab") as file:
            file.write(line.encode())

    def add_image(self, tag: str, image: np.ndarray, step: int) -> None:
        """Save the image as a PNG file."""
        if image.shape[2] == 1:
            image = image[..., 0]  # imageio takes a greyscale image as H×W.
        path = self._make_folder("images", tag) / f"{step:08d}.png"
        with replacing(path) as temporary:
            imageio.imwrite(temporary, image, extension=".png")

    def add_text(self, tag: str, text: str, step: int) -> None:
        """Save the text as a UTF-8 file."""
        path = self._make_folder("text", tag) / f"{step:08d}.txt"
        path.write_text(text, encoding="utf-8", errors="replace")

    def mark(self) -> int:
        """Return the size of `metrics.jsonl` in bytes."""
        if not self.metrics.exists():
            return 0
        return self.metrics.stat().st_size

    def sync(self) -> None:
        """Flush `metrics.jsonl` to the disk."""
        if self.metrics.exists():
            sync(self.metrics)

    def rewind(self, mark: int, step: int) -> None:
        """Truncate `metrics.jsonl` to `mark` bytes, and delete the images and text of the steps after `step`."""
        if self.metrics.exists():
            os.truncate(self.metrics, self._end_of_step(mark, step))

        paths = [*self.folder.glob("images/**/*.png"), *self.folder.glob("text/**/*.txt")]
        for path in paths:
            if path.stem.isdecimal() and int(path.stem) > step:
                path.unlink()

    def _end_of_step(self, mark: int, step: int) -> int:
        """Return `mark` if a line ends there. If not, the file was shortened, or another launch has written it."""
        with self.metrics.open("rb") as file:
            file.seek(max(mark - 1, 0))
            if not mark or file.read(1) == b"\n":
                return mark
            file.seek(0)
            end = 0
            for line in file:
                match = re.match(rb'{"step": (\d+).*\n', line)
                if not match or int(match[1]) > step:
                    break
                end += len(line)
            return end

    def _make_folder(self, kind: str, tag: str) -> Path:
        folder = self.folder / kind / folder_name(tag)
        folder.mkdir(parents=True, exist_ok=True)
        return folder
