"""Implements `scaffold export`, which writes a run's weights in a form that can be loaded without this project."""

import argparse
import os
import sys
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from scaffold.base.remote import local_path
from scaffold.building.stored import load_part, load_task, untrained_model
from scaffold.errors import Mistake, comma_list, one_line
from scaffold.files import replacing
from scaffold.folder.folder import RunFolder
from scaffold.nested.wrappers import is_wrapper
from scaffold.reports.opening import open_one_run
from scaffold.state.hashing import hash_of

PREPROCESSORS = {"PreTrainedTokenizerBase", "ProcessorMixin", "ImageProcessingMixin", "FeatureExtractionMixin"}


def make_parser() -> argparse.ArgumentParser:
    """Return the parser of the command's arguments."""
    parser = argparse.ArgumentParser("scaffold export", description=main.__doc__)
    parser.add_argument("folder", metavar="FOLDER", help="a run, a checkpoint or a sweep, as a path or a URL")
    parser.add_argument("out", metavar="OUT", help="a .safetensors file, a .pt file, or a folder")
    parser.add_argument("--checkpoint", help="best (the default), latest or a step")
    parser.add_argument("--part", metavar="NAME", help="another module of the task, such as teacher or model.encoder")
    parser.add_argument("--average", type=int, metavar="K", help="write the mean of the K best checkpoints")
    return parser


def main(arguments: list[str]) -> int:
    """Write the weights that a run evaluated: as OUT.safetensors, as OUT.pt, or into a folder by `save_pretrained`."""
    args = make_parser().parse_args(arguments)

    out = local_path(args.out, "OUT")
    with open_one_run(args.folder, takes_best_fold=False) as (run, checkpoint_in_path):
        if out.resolve().is_relative_to(run.checkpoints.folder.resolve()):
            raise Mistake(f"{out} is among the run's checkpoints; write it elsewhere.")
        checkpoint = args.checkpoint or checkpoint_in_path
        if args.average is None:
            module = load_part(run, checkpoint, ema=True, part=args.part)
        elif checkpoint is None:
            module = _average_of_best(run, args.average, args.part)
        else:
            raise Mistake("--average takes the best checkpoints, so name the run, and no checkpoint.")

        suffix = out.suffix.lower()
        if suffix == ".safetensors":
            _write_safetensors(module, out)
        elif suffix in (".pt", ".pth"):
            _write_torch_file(module, out)
        else:
            part = args.part or ("model" if run.config()["ema"] is None else "ema")
            _check_adapter_is_enough(module, run, part)
            _write_folder(module, out, part)
            _write_preprocessors(run, checkpoint, out)
    print(out)
    return 0


def _average_of_best(run: RunFolder, count: int, part: str | None) -> nn.Module:
    """Return the module with the mean of each floating-point tensor. Any other is that of the best checkpoint."""
    steps = [step for step in run.status().best_steps if step in run.checkpoints.steps()]
    if not 1 <= count <= len(steps):
        raise Mistake(
            f"--average {count}: the run has kept {len(steps)} best checkpoint(s). "
            "A run keeps as many as checkpoint.keep_best says."
        )
    module = load_part(run, steps[0], ema=True, part=part)
    best = module.state_dict()
    totals: dict[str, torch.Tensor] = {}  # of the differences from the best, for the tensors that have any
    for step in steps[1:count]:
        for key, value in load_part(run, step, ema=True, part=part).state_dict().items():
            if not isinstance(value, torch.Tensor) or hash_of(value) == hash_of(best[key]):
                continue
            if is_wrapper(value) or value.shape != best[key].shape:
                raise Mistake(f"{key} is quantized or changes its shape, so it cannot be averaged.")
            if value.is_floating_point() or value.is_complex():
                wide = torch.complex128 if value.is_complex() else torch.float64
                totals[key] = totals.get(key, 0) + (value.to(wide) - best[key].to(wide))
    means = {key: best[key].to(total.dtype) + total / count for key, total in totals.items()}
    for key, mean in means.items():  # Tied weights have several keys, so none may change before all are computed.
        best[key].copy_(mean)
    module.load_state_dict(best)
    print(f"Averaged the steps {comma_list(map(str, steps[:count]), 20)}.", file=sys.stderr)
    return module


def _check_adapter_is_enough(module: nn.Module, run: RunFolder, part: str) -> None:
    """A peft folder holds only the adapter, so all else must be what anyone gets who builds the base model."""
    peft = sys.modules.get("peft")
    top_name, _, inner_name = part.partition(".")
    if peft is None or not isinstance(module, peft.PeftModel) or top_name not in ("model", "ema"):
        return
    written = {tensor.data_ptr() for tensor in peft.get_peft_model_state_dict(module).values()}
    rebuilt = untrained_model(run).get_submodule(inner_name).state_dict()
    lost = []
    for key, value in module.state_dict().items():
        is_needed = isinstance(value, torch.Tensor) and ".original_module." not in key
        if is_needed and value.data_ptr() not in written and hash_of(value) != hash_of(rebuilt.get(key)):
            lost.append(key.removeprefix("base_model.model.").rpartition(".")[0])
    if lost:
        raise Mistake(
            f"An adapter would predict differently, since it leaves out {comma_list(dict.fromkeys(lost))}, which the "
            "base model's files do not have as the run did. Export a .safetensors file, which has all weights, or "
            "train with those layers in the peft config's modules_to_save."
        )


def _write_preprocessors(run: RunFolder, checkpoint: str | None, out: Path) -> None:
    """Save the Hugging Face tokenizers and processors that are attributes of the task."""
    if "transformers" not in sys.modules:
        return
    try:
        attributes = vars(load_task(run, checkpoint))
    except Exception as error:  # The model alone may need less, such as no data.
        print(f"The task could not be built, so no tokenizer was written: {one_line(error)}", file=sys.stderr)
        return
    kinds_written: set[str] = set()
    for name in sorted(attributes, key=lambda name: name not in ("tokenizer", "processor")):
        kinds = PREPROCESSORS & {kind.__name__ for kind in type(attributes[name]).__mro__}
        if kinds:  # A second one of its kind, such as a teacher's, would overwrite the first.
            attributes[name].save_pretrained(str(out / name if kinds & kinds_written else out))
            kinds_written |= kinds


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
        _give_usual_permissions(temporary)


def _give_usual_permissions(file: Path) -> None:
    """safetensors creates files that only their owner may read, whatever the umask."""
    umask = os.umask(0)
    os.umask(umask)
    file.chmod(0o666 & ~umask)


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
    for file in out.glob("*.safetensors"):
        _give_usual_permissions(file)
