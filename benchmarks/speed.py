"""Run the contenders in turn, several times, and print their ratios with the spread.

python -m benchmarks.speed [--rounds N] [SECTION…]      # by default, all but gpu_tiny
"""

import argparse
import compileall
import random
import shutil
import string
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from tabulate import tabulate

from benchmarks import loops, ours, saving, state
from tests.harness import ROOT, SCRIPTS, TRAIN, VISION, Process, on_ranks

TINY = "model=mlp", "batch.size=64", "threads=1", "device=cpu"
STEPS = 2000


def elsewhere(function, *arguments, ranks=1):
    """A contender that runs in fresh processes, as ours does."""
    return lambda: on_ranks(ranks, function, *arguments)[0]


def timed(*argv):
    began = time.perf_counter()
    subprocess.run([sys.executable, *argv], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def in_turns(rounds, contenders):
    """Each contender's measure in each round. The rounds go forwards and backwards, so that a drift favours none."""
    found = {name: [] for name in contenders}
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            found[name].append(contenders[name]())
    return {name: np.array(values) for name, values in found.items()}


def show(title, seconds, *bases):
    """The median time, and of the ratios within each round the median and the quartiles."""

    def ratio(values, base):
        return "{:.2f} ({:.2f} to {:.2f})".format(*np.quantile(values / seconds[base], [0.5, 0.25, 0.75]))

    rows = [(name, np.median(each) * 1e3, *(ratio(each, base) for base in bases)) for name, each in seconds.items()]
    print(tabulate(rows, [title, "ms", *(f"× {base}" for base in bases)], "github", floatfmt=".3f"), "\n", flush=True)


def text_file(scratch):
    (path := scratch / "text.txt").write_text("".join(random.Random(0).choices(string.printable[:65], k=10**6)))
    return path


def tiny(rounds, _):
    contenders = {"scaffold": partial(ours.step_time, *TINY, f"steps={STEPS}")}
    plain = {loop.__name__: loop for loop in (loops.textbook, loops.tuned, loops.tuned_with_metrics)}
    contenders |= {name: elsewhere(loop, STEPS) for name, loop in plain.items()}
    show("step, tiny MLP", in_turns(rounds * 5, contenders), *plain)


def peers(rounds, _):
    contenders = {"scaffold": partial(ours.step_time, *TINY, f"steps={STEPS}")}
    for peer in (loops.lightning, loops.accelerate, loops.ignite):
        contenders[peer.__name__] = elsewhere(peer, STEPS, False)
        contenders[f"{peer.__name__}, tuned"] = elsewhere(peer, STEPS, True)
    show("step, tiny MLP", in_turns(rounds * 2, contenders), "scaffold", "ignite, tuned")


def language(scratch, steps):
    return (
        "experiment=char_lm",
        f"data.path={text_file(scratch)}",
        f"steps={steps}",
        "every.log=10",
        "task.sample_length=1",
    )


def char_lm(rounds, scratch):
    contenders = {
        "scaffold": partial(ours.step_time, *language(scratch, 100), "threads=2", "device=cpu"),
        "tuned": elsewhere(loops.tuned_lm, text_file(scratch), 100, 2, 12, 10),
    }
    show("step, char_lm", in_turns(rounds * 2, contenders), "tuned")


def jpeg(rounds, scratch):
    if Path(sys.prefix) != VISION:
        subprocess.run([VISION / "bin/python", "-m", "benchmarks.speed", f"--rounds={rounds}", "jpeg"], check=True)
        return
    from benchmarks import jpeg

    jpeg.write_photos(scratch)
    contenders = {
        "scaffold": partial(ours.step_time, *jpeg.overrides(scratch)),
        "tuned": elsewhere(jpeg.tuned, scratch),
    }
    show(f"step, JPEG folder, torch {torch.__version__}", in_turns(rounds * 3, contenders), "tuned")


def lora(rounds, _):
    from benchmarks import lora

    contenders = {"scaffold": partial(ours.step_time, *lora.OVERRIDES), "Trainer": elsewhere(lora.trainer)}
    show("step with saves, distilgpt2 with LoRA", in_turns(rounds, contenders), "Trainer")


def ranks(rounds, scratch):
    char_lm_loop = loops.tuned_lm, text_file(scratch), 60, 1, 12, 10
    for title, count, overrides, micro, plain in (
        ("tiny MLP", 2, (*TINY, "steps=1000"), 32, (loops.tuned, 1000)),
        ("char_lm", 2, (*language(scratch, 60), "device=cpu"), 6, char_lm_loop),
        ("char_lm", 3, (*language(scratch, 60), "device=cpu"), 4, char_lm_loop),
    ):
        launch = partial(ours.step_time, *overrides, f"distributed.nproc={count}", "threads=1")
        contenders = {"scaffold": launch, "exact": partial(launch, "determinism=exact", f"batch.micro={micro}")}
        contenders["DDP"] = elsewhere(*plain, ranks=count)
        turns = rounds * (6 if title == "tiny MLP" else 2)  # Its time is mostly gloo's latency, which is noisy.
        show(f"step, {title}, {count} ranks", in_turns(turns, contenders), "DDP")


def save(rounds, _):
    contenders = {way: elsewhere(saving.others, way) for way in ("torch.save", "dcp.async_save", "a plain copy")}
    found = in_turns(rounds * 2, {"scaffold": elsewhere(saving.ours), **contenders})
    for index, title in enumerate(["wait, first 600 MB save", "wait, later saves"]):
        show(title, {way: values[:, index] for way, values in found.items()}, "a plain copy", "torch.save")
    show("steps' time lost while it writes", {way: found[way][:, 2] for way in ("scaffold", "dcp.async_save")})


def mirror(rounds, scratch):
    """The steps of a run that saves 200 kB twice a second, and of one that saves 50 MB every two seconds."""
    store = {"script": SCRIPTS / "with_lab_store.py", "env": {"DELAY": 1, "PYTHONPATH": ROOT}}
    for title, overrides in (
        ("tiny MLP", ("steps=6000", "every.save=500")),
        ("4M parameters", ("model.hidden=[2000,2000]", "steps=250", "every.save=50")),
    ):
        launch = partial(ours.step_time, *TINY, *overrides, **store)
        contenders = {"mirrored": partial(launch, "mirror=lab://bucket"), "not mirrored": launch}
        show(f"step with saves, {title}, a second for each request", in_turns(rounds * 4, contenders), "not mirrored")


def start(rounds, _):
    def bare():
        script = "import time, torch; torch.optim.AdamW(torch.nn.Linear(2, 2).parameters()); print(time.time())"
        began = time.time()
        return float(subprocess.check_output([sys.executable, "-c", script])) - began

    contenders = {"scaffold": lambda: ours.ticks("steps=1", cold=True)[0][0][1], "torch and an optimizer": bare}
    show("launch to first step", in_turns(rounds * 3, contenders), "torch and an optimizer")


def sweep_ticks(jobs):
    return [job[0] for job in ours.ticks("-m", *TINY, "steps=1", f"seed=range({jobs})")]


def sweep(rounds, _):
    contenders = {
        "each further job": lambda: (sweep_ticks(12)[-1][1] - sweep_ticks(2)[-1][1]) / 10,
        "import torch": partial(timed, "-c", "import os, torch; os._exit(0)"),
    }
    show("a sweep of one-step jobs", in_turns(rounds, contenders), "import torch")


def scaling(_, scratch):
    def last(*overrides):
        return ours.ticks(*TINY, *overrides)[0][-1]

    virtual = "data._target_=benchmarks.ours.Virtual", "steps=3000"
    mixed = "data._target_=benchmarks.ours.VirtualMixture", "steps=1"
    measures = {
        "steps: 10⁴, 10⁵": [last(f"steps={n}") for n in (10**4, 10**5)],
        "samples: 10⁸, 10⁹": [last(*virtual, f"+data.samples={n}") for n in (10**8, 10**9)],
        "samples of a mixture: 10⁴, 10⁹": [last(*mixed, f"+data.samples={n}") for n in (10**4, 10**9)],
        "kept checkpoints: 100, 1,000": [last(f"steps={n}", "checkpoint.keep_every=1") for n in (100, 1000)],
        "sweep jobs: 20, 200": [sweep_ticks(n)[-1] for n in (20, 200)],
    }
    rows = [(name, a[1], b[1], b[1] / a[1], a[2], b[2]) for name, (a, b) in measures.items()]
    print(
        tabulate(rows, ["from less to more", "s", "s", "ratio", "peak MB", "peak MB"], "github", floatfmt=".1f"), "\n"
    )


def listing(rounds, scratch):
    Process(TRAIN, "steps=1", "name=one", cwd=scratch).wait()
    for number in range(1000):
        (scratch / f"many/{number}").mkdir(parents=True)
        for name in ("config.yaml", "status.json"):
            shutil.copy(scratch / "outputs/one" / name, scratch / f"many/{number}")
    contenders = {
        "scaffold runs": partial(timed, "-m", "scaffold", "runs", scratch / "many"),
        "import torch": partial(timed, "-c", "import torch"),
    }
    show("listing 1,000 runs", in_turns(rounds, contenders), "import torch")


def memory(_, scratch):
    rows = []
    for strategy, count in (("ddp", 2), ("fsdp", 1), ("fsdp", 2), ("fsdp", 4)):
        large = "model.width=1024", "model.heads=8", "model.layers=8", "data.context=8", "device=cpu"
        placed = f"distributed={strategy}", f"distributed.nproc={count}"
        [[*_, (_, _, peak)]] = ours.ticks(*language(scratch, 3), *large, *placed, "every.log=1")
        rows.append((strategy, count, peak))
    print(tabulate(rows, ["a 100M-parameter GPT", "ranks", "peak MB of rank 0"], "github", floatfmt=".0f"), "\n")


def gpu(rounds, scratch, shape=(12, 12, 768), context=1024, size=16, vocabulary=50304):
    if not torch.cuda.is_available():
        print("The GPU benchmark was not run: there is no CUDA device.")
        return
    layers, heads, width = shape
    model = f"model={{layers:{layers},heads:{heads},width:{width},vocabulary:{vocabulary}}}"
    sizes = model, f"data.context={context}", f"batch.size={size}"
    launch = partial(ours.step_time, *language(scratch, 60), *sizes, "device=cuda", "precision=bf16", "compile=true")
    contenders = {mode: partial(launch, f"determinism={mode}") for mode in ("fast", "repeatable", "exact")}
    contenders["tuned"] = elsewhere(
        loops.tuned_lm, text_file(scratch), 60, 1, size, 10, "cuda", context, shape, vocabulary
    )
    show(f"step of {size * context:,} tokens, {layers} layers of width {width}", in_turns(rounds, contenders), "tuned")


def objects(rounds, scratch):
    state.report()


def gpu_tiny(rounds, scratch):
    """Its figures mean nothing. It shows that the section runs."""
    gpu(rounds, scratch, shape=(1, 2, 16), context=8, size=2, vocabulary=128)


def main():
    in_order = (
        tiny,
        peers,
        char_lm,
        jpeg,
        lora,
        ranks,
        save,
        mirror,
        objects,
        start,
        sweep,
        scaling,
        listing,
        memory,
        gpu,
    )
    sections = {section.__name__: section for section in (*in_order, gpu_tiny)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(sections)}")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    compileall.compile_dir(ROOT / "scaffold", quiet=1)  # as any launch but the first finds it
    for name in args.sections or [section.__name__ for section in in_order]:
        with tempfile.TemporaryDirectory() as scratch:
            sections[name](args.rounds, Path(scratch))


if __name__ == "__main__":
    main()
