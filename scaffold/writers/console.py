"""Print metrics and messages on the console."""

import math
import os
import shlex
import sys
import time

from tabulate import tabulate
from tqdm import tqdm

from scaffold.base.imports import in_notebook
from scaffold.writers.base import RunInfo, Writer

BAR_FORMAT = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}, {remaining} left{postfix}"


class ConsoleWriter(Writer):
    """This writer shows a progress bar on a terminal or in a notebook.

    Elsewhere, such as in a cluster job's log, it prints a line of training metrics at most every `seconds` seconds.
    """

    def __init__(self, seconds: float = 10.0) -> None:
        self.seconds = seconds
        self.run: RunInfo | None = None
        self.bar: tqdm | None = None
        self.started_at = time.monotonic()
        self.printed_at = -math.inf

    def start(self, run: RunInfo) -> None:
        """Print the config and the parameter counts, and open the progress bar."""
        self.run = run
        self.started_at = time.monotonic()

        settings = []
        for key, value in run.config.items():
            if value not in (None, [], {}):
                settings.append((key, str(value)))
        say(tabulate(settings, ["config", "value"], disable_numparse=True) + "\n")
        sizes = [(name, *counts) for name, counts in run.sizes.items()]
        say(tabulate(sizes, ["module", "parameters", "trainable"], intfmt=",") + "\n")

        if sys.stdout.isatty() or in_notebook():
            self.bar = tqdm(
                total=run.steps, initial=run.step, bar_format=BAR_FORMAT, file=sys.stdout, dynamic_ncols=True
            )

    def add_scalars(self, scalars: dict[str, float], step: int) -> None:
        """Show training metrics as progress, and print all other metrics at once."""
        speed = scalars.get("perf/samples_per_second")  # Only the training metrics come with a speed.
        if self.run is None or speed is None:
            say(f"step {step}  {_format_scalars(scalars)}")
        elif self.bar is not None:
            _update_bar(self.bar, scalars, step, speed)
        elif time.monotonic() >= self.printed_at + self.seconds or step == self.run.steps:
            self._print_progress(self.run, scalars, step, speed)

    def add_text(self, tag: str, text: str, step: int) -> None:
        """Print text, with "?" in place of the control characters that a terminal would interpret."""
        printable = "".join(map(_printable, text))
        say(f"step {step}  {tag}:\n{printable}")

    def finish(self, results: dict[str, float]) -> None:
        """Print the final metrics, and where to find the run."""
        self.close()
        say("\n" + tabulate(results.items(), ["result", "value"], floatfmt=".5g"))
        if self.run is not None:
            folder = str(self.run.folder)
            say(f"\nRun folder: {folder}")
            say(f"Curves:     tensorboard --logdir {shlex.quote(folder)}")

    def close(self) -> None:
        """Close the progress bar."""
        if self.bar is not None:
            self.bar.close()
            self.bar = None

    def _print_progress(self, run: RunInfo, scalars: dict[str, float], step: int, speed: float) -> None:
        self.printed_at = time.monotonic()
        steps_in_this_launch = max(step - run.step, 1)
        seconds_per_step = (self.printed_at - self.started_at) / steps_in_this_launch
        time_left = tqdm.format_interval(seconds_per_step * (run.steps - step))
        metrics = {tag: value for tag, value in scalars.items() if not tag.startswith("perf/")}
        say(f"step {step}/{run.steps}  {_format_scalars(metrics)}  {speed:,.0f} samples/s  {time_left} left")


def say(text: str, error: bool = False) -> None:
    """Print a line above the progress bar, to stderr if `error` is set.

    If nobody reads the output any more, discard it and carry on. Ctrl-C also ends the `tee` of a pipeline, and the
    run must still save its checkpoint.
    """
    stream = sys.stderr if error else sys.stdout
    try:
        tqdm.write(text, stream)
        stream.flush()
    except OSError:  # The pipe is broken, or the terminal has been closed.
        devnull = os.open(os.devnull, os.O_WRONLY)
        os.dup2(devnull, stream.fileno())


def _update_bar(bar: tqdm, scalars: dict[str, float], step: int, speed: float) -> None:
    losses = {tag: value for tag, value in scalars.items() if tag.endswith("loss")}
    text = f"{_format_scalars(losses)}, {speed:,.0f} samples/s"
    if "train/epoch" in scalars:
        text = f"epoch {scalars['train/epoch']:.2f}, {text}"
    bar.set_postfix_str(text, refresh=False)
    bar.update(step - bar.n)


def _format_scalars(scalars: dict[str, float]) -> str:
    return "  ".join(f"{tag} {value:.4g}" for tag, value in scalars.items())


def _printable(character: str) -> str:
    if character.isprintable() or character in "\n\t":
        return character
    return "?"
