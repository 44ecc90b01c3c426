"""Implements `scaffold export`, which writes a run's weights in a form that can be loaded without this project."""

import argparse
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from scaffold.base.remote import local_path
from scaffold.building.stored import load_part
from scaffold.errors import Mistake, comma_list
from scaffold.files import replacing
from scaffold.nested.wrappers import is_wrapper
from scaffold.reports.opening import open_one_run


def main(arguments: list[str]) -> int:
    """Write the weights that a run evaluated: as OUT.safetensors, as OUT.pt, or into a folder by `save_pretrained`."""
    parser = argparse.ArgumentParser("scaffold export", description=main.__doc__)
    parser.add_argument("folder")
    parser.add_argument("out")
    parser.add_argument("--checkpoint", help="best (the default), latest or a step")
    parser.add_argument("--part", metavar="NAME", help="another module of the task, such as teacher or model.encoder")
    args = parser.parse_args(arguments)

    out = local_path(args.out, "OUT")
    with open_one_run(args.folder) as (run, checkpoint_in_path):
        if out.resolve().is_relative_to(run.checkpoints.folder.resolve()):
            raise Mistake(f"{out} is among the run's checkpoints; write it elsewhere.")
        module = load_part(run, args.checkpoint or checkpoint_in_path, ema=True, part=args.part)
        default_part = "model" if run.config()["ema"] is None else "ema"

    suffix = out.suffix.lower()
    if suffix == ".safetensors":
        _write_safetensors(module, out)
    elif suffix in (".pt", ".pth"):
        _write_torch_file(module, out)
    else:
        _write_folder(module, out, args.part or default_part)
    print(out)
    return 0


def _write_safetensors(module: nn.Module, out: Path) -> None:
    weights = module.state_dict()
    non_tensors = [key for key, value in weights.items() if not isinstance(value, torch.Tensor) or is_wrapper(value)]
    if non_tensors:
        names = comma_list(non_tensors)
        raise Mistake(f"safetensors holds only plain tensors, which {names} is not; write a .pt file.")
    # safetensors rejects tied and channels-last weights, so each key gets its own contiguous copy.
    copies = {key: value.clone(memory_format=torch.contiguous_format) for key, value in weights.items()}
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as temporary:
        safetensors.torch.save_file(copies, temporary, metadata={"format": "pt"})


def _write_torch_file(module: nn.Module, out: Path) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as temporary, temporary.open("wb") as file:
        torch.save(module.state_dict(), file)


def _write_folder(module: nn.Module, out: Path, part: str) -> None:
    """Call the module's `save_pretrained`. `part` is the module's name, which an error uses to suggest a submodule."""
    if not hasattr(module, "save_pretrained"):
        advice = "name a .safetensors or .pt file"
        for name, submodule in module.named_modules(prefix=part):
            if hasattr(submodule, "save_pretrained"):
                advice = f"use --part {name}"
                break
        raise Mistake(f"A {type(module).__name__} has no `save_pretrained` to write a folder with; {advice}.")
    # This raises if `out` is a file, where transformers would only log an error.
    out.mkdir(parents=True, exist_ok=True)
    module.save_pretrained(str(out))  # type: ignore[operator]
