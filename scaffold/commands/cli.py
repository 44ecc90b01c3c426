"""Run the `scaffold` command. Only the chosen subcommand is imported, so that looking at runs does not load torch."""

import argparse
import importlib
import os
import sys

from scaffold.errors import Failure, Mistake

# Each command is a module in commands/, with a function `main(arguments)` that returns the exit status.
# All but `train` also have `make_parser()`, from which docs/generate.py writes the reference.
COMMANDS = {
    "train": "train, as `python train.py` does",
    "check": "test whether an experiment is bitwise reproducible, also when it is resumed",
    "runs": "list runs with their progress, and why each one ended",
    "table": "print the mean and standard deviation over seeds for each config, as Markdown, CSV or LaTeX",
    "diff": "show how two runs differ in config, code, packages and results, or find the first step that differs",
    "report": "write an HTML page on a sweep or a run",
    "eval": "evaluate a checkpoint with its run's own config",
    "predict": "write a run's predictions for a dataset, or combine those of several runs",
    "reproduce": "rerun from the recorded code, and test whether the result is bitwise identical",
    "replay": "compute a past step again, and show its samples' losses and its modules' norms",
    "verify": "test whether today's code and packages still give a run's results",
    "export": "write a run's weights as safetensors, a plain file or a Hugging Face folder",
    "new": "make a small project that depends on this library",
}


def main() -> None:
    """Run the subcommand named in `sys.argv`, and exit with its status. Bad input prints a message and exits with 2."""
    parser = argparse.ArgumentParser("scaffold", description="Train models, and inspect their runs.")
    subcommands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for name, summary in COMMANDS.items():
        subcommands.add_parser(name, help=summary)
    name = parser.parse_args(sys.argv[1:2]).command  # The subcommand parses the other arguments itself.

    # Not every console's encoding has every character.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        command = importlib.import_module(f"scaffold.commands.{name}")
        sys.exit(command.main(sys.argv[2:]))
    except (Mistake, Failure) as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    except BrokenPipeError:
        # The reader has closed the pipe, as `head` does. Python's flush of stdout at exit must not fail again.
        devnull = os.open(os.devnull, os.O_WRONLY)
        os.dup2(devnull, sys.stdout.fileno())
    except OSError as error:
        if error.filename is None:
            raise
        print(f"{error.filename}: {error.strerror}.", file=sys.stderr)
        sys.exit(2)
