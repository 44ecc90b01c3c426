"""Kill runs at random moments until they finish, and compare each with a run that was never killed.

python -m benchmarks.crash --kills=500
"""

import argparse
import itertools
import os
import random
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

from tabulate import tabulate

from tests.harness import LAB, ROOT, TRAIN, Process, assert_same_run, processes_in, status, until, verified

BASE = "name=run", "steps=120", "model.width=192", "threads=1", "checkpoint.keep=2"
SETTINGS = [
    "every={log:3,eval:7,save:1}",
    "every={log:4,eval:5,save:3} batch.micro=5 precision=bf16 ema=0.9 model.batchnorm=true",
    "every={log:5,eval:9,save:2} data._target_=benchmarks.ours.Sampled determinism=exact batch.micro=5",
    "every={log:7,eval:9,save:2} task._target_=benchmarks.ours.TelltaleTeacher distributed.nproc=3",
    "every={log:4,eval:7,save:3} data._target_=benchmarks.ours.Mixed determinism=exact batch.micro=3 clip_norm=1",
    "every={log:3,eval:11,save:4} distributed=fsdp distributed.nproc=2 clip_norm=1",
]
# A random delay seldom lands in what takes a millisecond, so some kills wait for it to begin.
AMBUSHES = {"mid-save": "checkpoints/.writing_*", "mid-prune": "checkpoints/.deleting_*"}


def launch(folder, setting, *more):
    task = "task._target_=benchmarks.ours.Telltale"
    return Process(TRAIN, *LAB, *BASE, task, *setting.split(), *more, cwd=folder, env={"PYTHONPATH": ROOT})


def launches(run):
    return len(status(run)["launches"]) if (run / "status.json").exists() else 0


def kill_once(folder, setting, span, rng, resumes):
    """Launch, kill, and say what was cut; None if the run finished first."""
    run = folder / "outputs/run"
    before = launches(run)
    newest = max(run.glob("checkpoints/step_*"), default=None)
    comparable = newest is not None and (newest / "next_step.json").exists()
    (folder / "evaluating").unlink(missing_ok=True)
    varied = [f"batch.workers={rng.choice([0, 0, 1])}"]
    if "determinism=exact" in setting:
        varied.append(f"distributed.nproc={rng.choice([1, 2, 3, 4])}")
    process = launch(folder, setting, *varied)
    aim = rng.choice(["start-up", "any", "any", "any", *AMBUSHES])
    if aim == "start-up":
        time.sleep(rng.uniform(0, 0.5))
    else:
        until(lambda: launches(run) > before or process.code is not None)
        time.sleep(rng.uniform(0, span))
    while aim in AMBUSHES and process.code is None and not any(run.glob(AMBUSHES[aim])):
        os.sched_yield()
    process.send(signal.SIGKILL, group=rng.random() < 0.5)
    process.wait(None)
    until(lambda: not processes_in(folder))
    assert process.code in (0, -signal.SIGKILL), process.output
    if launches(run) > before and newest is not None:
        got_further = max(run.glob("checkpoints/step_*")) > newest
        if verified(run)[-1] is None:
            assert not (comparable and got_further), "A resume that had a fingerprint to compare with did not."
            resumes["killed before its first step ended" if comparable else "had no fingerprint yet"] += 1
        else:
            assert verified(run)[-1], process.output
            resumes["verified"] += 1
    if process.code == 0:
        return None
    if launches(run) == before:
        return "start-up"
    cut = [phase for phase, pattern in reversed(AMBUSHES.items()) if any(run.glob(pattern))]
    return cut[0] if cut else "evaluation" if (folder / "evaluating").exists() else "steps"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, kills, resumes, runs = random.Random(args.seed), Counter(), Counter(), 0
    moves = 0
    with tempfile.TemporaryDirectory() as scratch:
        for seed, setting in enumerate(itertools.cycle(SETTINGS)):
            if kills.total() >= args.kills:
                break
            setting += f" seed={seed}"
            reference, victim = (Path(tempfile.mkdtemp(dir=scratch)) for _ in range(2))
            process = launch(reference, setting)
            until((reference / "outputs/run/status.json").exists)
            began = time.monotonic()
            process.wait()
            span = (time.monotonic() - began) / 8
            while phase := kill_once(victim, setting, span, rng, resumes):
                kills[phase] += 1
            checked_by_kill_once = range(1 + launches(victim / "outputs/run"))
            assert_same_run(victim / "outputs/run", reference / "outputs/run", unverified=checked_by_kill_once)
            runs += 1
            counts = [launch["processes"] for launch in status(victim / "outputs/run")["launches"]]
            moves += sum(before != after for before, after in itertools.pairwise(counts))
            print(f"{kills.total():4} kills so far; same bits with {setting}", flush=True)
    print(tabulate(kills.most_common(), ["killed during", "times"]))
    print(tabulate(resumes.most_common(), ["resumes", "times"]))
    print(f"{moves} resumes had another number of processes than the launch before.")
    print(
        f"{kills.total()} kills over {runs} runs, all bit-identical to their references, with each point logged once."
    )


if __name__ == "__main__":
    main()
