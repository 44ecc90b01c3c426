"""The `scaffold` command. It imports only the subcommand that is asked for, so looking at runs costs no torch."""

import argparse
import importlib
import os
import sys

from scaffold.errors import Failure, Mistake

# Each is a module in commands/, with a function `main(arguments)` that returns the exit status.
COMMANDS = {
    "train": "what `python train.py` does",
    "check": "test whether an experiment repeats and resumes bit for bit",
    "runs": "what is running, how far it is, and why a run ended",
    "table": "the mean and spread over seeds for each config, as Markdown, CSV or LaTeX",
    "diff": "how two runs differ in config, code, packages and results",
    "report": "an HTML page on a sweep or a run",
    "eval": "score a checkpoint with its run's own config",
    "reproduce": "rerun from the recorded code, and compare the bits",
    "export": "write a run's weights as safetensors, a plain file or a Hugging Face folder",
    "new": "make a small project that depends on this library",
}


def main() -> None:
    parser = argparse.ArgumentParser("scaffold", description="Train, and look at what was trained.")
    subcommands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for name, summary in COMMANDS.items():
        subcommands.add_parser(name, help=summary)
    name = parser.parse_args(sys.argv[1:2]).command
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # Not every console has every letter.
    try:
        sys.exit(importlib.import_module(f"scaffold.commands.{name}").main(sys.argv[2:]))
    except (Mistake, Failure) as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    except BrokenPipeError:  # The reader has had enough, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        if error.filename is None:
            raise
        print(f"{error.filename}: {error.strerror}.", file=sys.stderr)
        sys.exit(2)
