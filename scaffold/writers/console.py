"""Metrics and messages on the console."""

import math
import os
import shlex
import sys
import time

from tabulate import tabulate
from tqdm import tqdm

from scaffold.base.imports import in_notebook
from scaffold.writers.base import RunInfo, Writer


class ConsoleWriter(Writer):
    """A progress bar on a terminal or in a notebook; elsewhere, a line of training metrics at most every `seconds`."""

    def __init__(self, seconds: float = 10.0) -> None:
        self.seconds = seconds
        self.run: RunInfo | None = None
        self.bar: tqdm | None = None
        self.started_at = time.monotonic()
        self.printed_at = -math.inf

    def start(self, run: RunInfo) -> None:
        self.run = run
        self.started_at = time.monotonic()
        settings = [(key, str(value)) for key, value in run.config.items() if value not in (None, [], {})]
        sizes = [(name, *counts) for name, counts in run.sizes.items()]
        say(tabulate(settings, ["config", "value"], disable_numparse=True) + "\n")
        say(tabulate(sizes, ["module", "parameters", "trainable"], intfmt=",") + "\n")
        if sys.stdout.isatty() or in_notebook():
            layout = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}, {remaining} left{postfix}"
            self.bar = tqdm(total=run.steps, initial=run.step, bar_format=layout, file=sys.stdout, dynamic_ncols=True)

    def add_scalars(self, scalars: dict[str, float], step: int) -> None:
        speed = scalars.get("perf/samples_per_second")
        if self.run is None or speed is None:
            say(f"step {step}  {_pairs(scalars)}")
        elif self.bar is not None:
            losses = {tag: value for tag, value in scalars.items() if tag.endswith("loss")}
            epoch = f"epoch {scalars['train/epoch']:.2f}, " if "train/epoch" in scalars else ""
            self.bar.set_postfix_str(f"{epoch}{_pairs(losses)}, {speed:,.0f} samples/s", refresh=False)
            self.bar.update(step - self.bar.n)
        elif time.monotonic() >= self.printed_at + self.seconds or step == self.run.steps:
            self.printed_at = time.monotonic()
            seconds_per_step = (self.printed_at - self.started_at) / max(step - self.run.step, 1)
            left = seconds_per_step * (self.run.steps - step)
            shown = _pairs({tag: value for tag, value in scalars.items() if not tag.startswith("perf/")})
            say(f"step {step}/{self.run.steps}  {shown}  {speed:,.0f} samples/s  {tqdm.format_interval(left)} left")

    def add_text(self, tag: str, text: str, step: int) -> None:
        """Print text, without the control characters that a terminal would obey."""
        printable = "".join(letter if letter.isprintable() or letter in "\n\t" else "?" for letter in text)
        say(f"step {step}  {tag}:\n{printable}")

    def finish(self, results: dict[str, float]) -> None:
        self.close()
        say("\n" + tabulate(results.items(), ["result", "value"], floatfmt=".5g"))
        if self.run is not None:
            say(f"\nRun folder: {self.run.folder}")
            say(f"Curves:     tensorboard --logdir {shlex.quote(str(self.run.folder))}")

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
            self.bar = None


def _pairs(scalars: dict[str, float]) -> str:
    return "  ".join(f"{tag} {value:.4g}" for tag, value in scalars.items())


def say(text: str, error: bool = False) -> None:
    """Print above the progress bar, and carry on if no one reads: Ctrl-C also ends the `tee` of a pipeline."""
    stream = sys.stderr if error else sys.stdout
    try:
        tqdm.write(text, stream)
        stream.flush()
    except OSError:  # a broken pipe, or a terminal that has been closed
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
