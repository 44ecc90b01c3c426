"""`scaffold export`: a run's weights in a form that needs nothing of this project."""

import argparse
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from scaffold.base.remote import local_path
from scaffold.building.stored import load_part
from scaffold.errors import Mistake, comma_list
from scaffold.files import replacing
from scaffold.reports.summary import opened_run


def main(arguments: list[str]) -> int:
    """Write the weights that a run scored: as OUT.safetensors, as OUT.pt, or into a folder by `save_pretrained`."""
    parser = argparse.ArgumentParser("scaffold export", description=main.__doc__)
    parser.add_argument("folder")
    parser.add_argument("out")
    parser.add_argument("--checkpoint", help="best (the default), latest or a step")
    parser.add_argument("--part", metavar="NAME", help="another module of the task, such as teacher or model.encoder")
    args = parser.parse_args(arguments)

    out = local_path(args.out, "OUT")
    with opened_run(args.folder) as (run, checkpoint):
        if out.resolve().is_relative_to(run.checkpoints.folder.resolve()):
            raise Mistake(f"{out} is among the run's checkpoints; write it elsewhere.")
        module = load_part(run, args.checkpoint or checkpoint, ema=True, part=args.part)
        name = args.part or ("model" if run.config()["ema"] is None else "ema")
    if out.suffix.lower() in (".safetensors", ".pt", ".pth"):
        _write_file(module, out)
    else:
        _write_folder(module, out, name)
    print(out)
    return 0


def _write_file(module: nn.Module, out: Path) -> None:
    weights = module.state_dict()
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as temporary:
        if out.suffix.lower() != ".safetensors":
            with temporary.open("wb") as file:
                torch.save(weights, file)
        elif others := [key for key, value in weights.items() if not isinstance(value, torch.Tensor)]:
            raise Mistake(f"safetensors holds only tensors, which {comma_list(others)} is not; write a .pt file.")
        else:  # It refuses tied and channels-last weights, so each key gets a plain copy.
            plain = {key: value.clone(memory_format=torch.contiguous_format) for key, value in weights.items()}
            safetensors.torch.save_file(plain, temporary, metadata={"format": "pt"})


def _write_folder(module: nn.Module, out: Path, name: str) -> None:
    able = {inner: each for inner, each in module.named_modules(prefix=name) if hasattr(each, "save_pretrained")}
    if name not in able:
        advice = f"use --part {next(iter(able))}" if able else "name a .safetensors or .pt file"
        raise Mistake(f"A {type(module).__name__} has no `save_pretrained` to write a folder with; {advice}.")
    out.mkdir(parents=True, exist_ok=True)  # Given a file's path, transformers would only log an error.
    module.save_pretrained(str(out))  # type: ignore[operator]
