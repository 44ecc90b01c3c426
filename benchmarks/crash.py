"""Kill runs at random moments until they finish, and compare each with a run that was never killed.

python -m benchmarks.crash --kills=2000
python -m benchmarks.crash --kills=300 lost_disk --store=s3://BUCKET/PREFIX
"""

import argparse
import itertools
import json
import os
import random
import re
import shutil
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from tabulate import tabulate

from scaffold.base.remote import Remote, is_url
from tests.harness import LAB, ROOT, TRAIN, Process, assert_same_run, processes_in, status, until, verified

BASE = "name=run", "steps=120", "model.width=192", "threads=1", "checkpoint.keep=2"
MILESTONE_EVERY = 25
SETTINGS = {
    "plain": "every={log:3,eval:7,save:1}",
    "bf16": "every={log:4,eval:5,save:3} batch.micro=5 precision=bf16 ema=0.9 model.batchnorm=true",
    "sampler": "every={log:5,eval:9,save:2} data._target_=benchmarks.ours.Sampled determinism=exact batch.micro=5",
    "teacher": "every={log:7,eval:9,save:2} task._target_=benchmarks.ours.TelltaleTeacher distributed.nproc=3",
    "mixture": (
        "every={log:4,eval:7,save:3} data._target_=benchmarks.ours.Mixed determinism=exact batch.micro=3 clip_norm=1"
    ),
    "fsdp": "every={log:3,eval:11,save:4} distributed=fsdp distributed.nproc=2 clip_norm=1",
    "replay": "every={log:5,eval:8,save:2} task._target_=benchmarks.ours.TelltaleReplay",
    "stages": "every={log:4,eval:9,save:2} batch.stages=[{from_step:30,size:10},{from_step:75,size:50}] batch.micro=8",
    # Each kill deletes outputs/.
    "lost_disk": f"every={{log:3,eval:7,save:2}} mirror=bucket checkpoint.keep_every={MILESTONE_EVERY}",
}
# A random delay seldom lands in what takes a millisecond, so some kills wait for it to begin.
AMBUSHES = {"mid-save": "checkpoints/.writing_*", "mid-prune": "checkpoints/.deleting_*", "mid-upload": ".uploading/*"}


def launch(folder, setting, *more):
    task = "task._target_=benchmarks.ours.Telltale"
    return Process(TRAIN, *LAB, *BASE, task, *setting.split(), *more, cwd=folder, env={"PYTHONPATH": ROOT})


def launches(run):
    return len(status(run)["launches"]) if (run / "status.json").exists() else 0


def in_mirror(folder, setting):
    """The mirror's status, and the names of its files. It must have all that it claims."""
    mirror = re.search(r"mirror=(\S+)", setting)[1]
    remote = Remote(f"{mirror if is_url(mirror) else folder / mirror}/run")
    stored, names = json.loads(remote.read("status.json") or "{}"), remote.sizes()
    safe = stored.get("mirrored", 0)
    claimed = {safe, stored.get("best", {}).get("step", 0), *range(0, safe + 1, MILESTONE_EVERY)} - {0}
    assert all(f"checkpoints/step_{step:08d}/checkpoint.json" in names for step in claimed), (stored, names)
    return stored, names


def kill_once(folder, setting, span, rng, resumes):
    """Launch, kill, and say what was cut; None if the run finished first."""
    run = folder / "outputs/run"
    loses_disk = "mirror=" in setting
    before = launches(run)
    newest = max(run.glob("checkpoints/step_*"), default=None)
    comparable = newest is not None and (newest / "next_step.json").exists()
    if loses_disk:
        stored, names = in_mirror(folder, setting)
        before = len(stored.get("launches", []))
        if stored.get("saved"):
            newest = Path(f"checkpoints/step_{stored['saved']:08d}")
            comparable = f"{newest}/next_step.json" in names
    (folder / "evaluating").unlink(missing_ok=True)
    varied = [f"batch.workers={rng.choice([0, 0, 1])}"]
    if "determinism=exact" in setting:
        varied.append(f"distributed.nproc={rng.choice([1, 2, 3, 4])}")
    process = launch(folder, setting, *varied)
    aim = rng.choice(["start-up", "any", "any", "any", "mid-save", "mid-prune", *["mid-upload"] * 3 * loses_disk])
    if aim == "start-up":
        time.sleep(rng.uniform(0, 0.5))
    else:
        until(lambda: launches(run) > before or process.code is not None)
        time.sleep(rng.uniform(0, span))
    while aim in AMBUSHES and process.code is None and not is_in(run, aim):
        os.sched_yield()
    if aim == "mid-upload":
        time.sleep(rng.uniform(0, 0.03))
    process.send(signal.SIGKILL, group=rng.random() < 0.5)
    process.wait(None)
    until(lambda: not processes_in(folder))
    assert process.code in (0, -signal.SIGKILL), process.output
    has_begun = launches(run) > before
    if has_begun and newest is not None:
        got_further = max(run.glob("checkpoints/step_*")).name > newest.name
        if verified(run)[-1] is None:
            assert not (comparable and got_further), "A resume that had a fingerprint to compare with did not."
            resumes["killed before its first step ended" if comparable else "had no fingerprint yet"] += 1
        else:
            assert verified(run)[-1], process.output
            resumes["verified"] += 1
    if process.code == 0:
        return None
    cut = [phase for phase in reversed(AMBUSHES) if is_in(run, phase)]
    if loses_disk:
        shutil.rmtree(folder / "outputs", ignore_errors=True)
    if not has_begun:
        return "start-up"
    return cut[0] if cut else "evaluation" if (folder / "evaluating").exists() else "steps"


def is_in(run, phase):
    with suppress(FileNotFoundError):  # A folder has gone while it was listed.
        return any(run.glob(AMBUSHES[phase]))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="SETTING", help=f"any of {', '.join(SETTINGS)}; default: all")
    parser.add_argument("--kills", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--store", help="an unused URL for the mirrors of lost_disk; default: a folder")
    args = parser.parse_args(arguments)
    rng, kills, resumes, runs = random.Random(args.seed), Counter(), Counter(), 0
    moves = 0
    with tempfile.TemporaryDirectory() as scratch:
        for seed, setting in enumerate(itertools.cycle(SETTINGS[name] for name in args.settings or SETTINGS)):
            if kills.total() >= args.kills:
                break
            setting += f" seed={seed}"
            reference, victim = (Path(tempfile.mkdtemp(dir=scratch)) for _ in range(2))
            process = launch(reference, setting)
            if args.store:
                setting = setting.replace("mirror=bucket", f"mirror={args.store}/{seed}")
            until((reference / "outputs/run/status.json").exists)
            began = time.monotonic()
            process.wait()
            span = (time.monotonic() - began) / 8
            if "mirror=" in setting:  # A launch gets nowhere unless an upload ends.
                span *= 6 if args.store else 3
            while kills.total() < args.kills and (phase := kill_once(victim, setting, span, rng, resumes)):
                kills[phase] += 1
            launch(victim, setting).wait()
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
