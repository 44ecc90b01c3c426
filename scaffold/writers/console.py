import math
import os
import shlex
import sys
import time

from tabulate import tabulate
from tqdm import tqdm

from scaffold.writers.base import RunInfo, Writer


class ConsoleWriter(Writer):
    """A progress bar on a terminal; elsewhere, a line of training metrics at most every `seconds`."""

    def __init__(self, seconds: float = 10.0) -> None:
        self.seconds = seconds
        self.run: RunInfo | None = None
        self.bar: tqdm | None = None
        self.started, self.printed = time.monotonic(), -math.inf

    def start(self, run: RunInfo) -> None:
        self.run, self.started = run, time.monotonic()
        settings = [(key, str(value)) for key, value in run.config.items() if value not in (None, [], {})]
        sizes = [(name, *counts) for name, counts in run.sizes.items()]
        say(tabulate(settings, ["config", "value"], disable_numparse=True) + "\n")
        say(tabulate(sizes, ["module", "parameters", "trainable"], intfmt=",") + "\n")
        if sys.stdout.isatty():
            layout = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}, {remaining} left{postfix}"
            self.bar = tqdm(total=run.steps, initial=run.step, bar_format=layout, file=sys.stdout, dynamic_ncols=True)

    def add_scalars(self, scalars: dict[str, float], step: int) -> None:
        speed = scalars.get("perf/samples_per_second")
        if self.run is None or speed is None:
            say(f"step {step}  {_pairs(scalars)}")
        elif self.bar is not None:
            losses = {tag: value for tag, value in scalars.items() if tag.endswith("loss")}
            self.bar.set_postfix_str(f"{_pairs(losses)}, {speed:,.0f} samples/s", refresh=False)
            self.bar.update(step - self.bar.n)
        elif time.monotonic() >= self.printed + self.seconds or step == self.run.steps:
            self.printed = time.monotonic()
            left = (self.printed - self.started) / max(step - self.run.step, 1) * (self.run.steps - step)
            shown = _pairs({tag: value for tag, value in scalars.items() if not tag.startswith("perf/")})
            say(f"step {step}/{self.run.steps}  {shown}  {speed:,.0f} samples/s  {tqdm.format_interval(left)} left")

    def add_text(self, tag: str, text: str, step: int) -> None:
        say(f"step {step}  {tag}:\n" + "".join(c if c.isprintable() or c in "\n\t" else "?" for c in text))

    def finish(self, results: dict[str, float]) -> None:
        self.close()
        say("\n" + tabulate(results.items(), ["result", "value"], floatfmt=".5g"))
        if self.run is not None:
            say(
                f"\nRun folder: {self.run.folder}\nCurves:     tensorboard --logdir {shlex.quote(str(self.run.folder))}"
            )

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
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
