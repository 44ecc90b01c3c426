"""Two machines share a mirror through random launches, kills, lost disks and failed requests.

The mirror's code is real, and the training is a stand-in: the weights of a step are the learning rates of all steps so
far. So one checkpoint belongs to another's history exactly if its weights are a prefix of the other's. The rules are
checked after every request that changes the store, since a kill can come after any.

MIRROR_SEQUENCES=500 runs more sequences.
"""

import itertools
import json
import os
import random
import shutil
import threading
from collections import Counter
from contextlib import suppress

import pytest
import torch

from scaffold.base.remote import Remote, StoreError
from scaffold.base.store import Store
from scaffold.errors import Mistake
from scaffold.folder.checkpoints import KEEP, check_files, checksum, write_manifest
from scaffold.folder.folder import LAUNCH_RECORD, RunFolder
from scaffold.folder.status import Launch
from scaffold.mirror.fetch import fetch_run
from scaffold.mirror.upload import Superseded, Upload
from tests.harness import contents

MILESTONE_EVERY = 4


def weights_in(run):
    """The weights of each checkpoint that has a manifest, by its folder's name."""
    manifests = [path for path in run.glob("checkpoints/*/checkpoint.json") if path.stat().st_size]
    return {path.parent.name: json.loads(path.with_name("model.pt").read_text()) for path in manifests}


def best_of(weights):
    return min(range(1, len(weights) + 1), key=lambda step: hash((*weights[:step], 0)))


def name_of(step):
    return f"step_{step:08d}"


class World(Remote):
    """The store, which fails on demand, and watches what is done to it."""

    def __init__(self, path, rng):
        super().__init__(str(path / "bucket/a"))
        self.run = RunFolder(path / "bucket/a")
        self.run.path.parent.mkdir()
        self.store, self.lock = Store(self.url), threading.Lock()
        self.may_delete = rng.random() < 0.8
        self.requests_left = None  # before an outage
        self.clock = itertools.count(1)
        self.results = []  # the weights of each step that the mirror has called safe

    def _request(self, action, method, *arguments):
        with self.lock:
            if self.requests_left == 0 or (method == "delete" and not self.may_delete):
                raise StoreError("refused")
            if self.requests_left:
                self.requests_left -= 1
            result = getattr(self.store, method)(*arguments)
            if method in ("put", "delete"):
                self.check()
            return result

    def check(self):
        if not self.run.status().is_written:
            step = max(map(len, self.results), default=0)
        else:
            step = self.run.status().mirrored
            assert step or not self.results
        if not step:
            return
        there = weights_in(self.run.path)
        newest = there[name_of(step)]
        # Rule 1: the mirror only ever moves on along the history that it has.
        assert all(newest[: len(earlier)] == earlier for earlier in self.results[-1:])
        self.results.append(newest)
        # Rule 2: it has what it claims, and any other checkpoint that a reader would use is of that history too.
        for wanted in {step, best_of(newest), *range(MILESTONE_EVERY, step + 1, MILESTONE_EVERY)}:
            check_files(self.run.checkpoints.path(wanted))
        assert all(each == newest[: len(each)] for each in there.values() if len(each) <= step)
        assert all((self.run.path / f"mine/{number}.txt").exists() for number in range(1, step + 1))


class Machine:
    def __init__(self, path, world):
        self.folder, self.world = RunFolder(path / "outputs/a"), world
        self.upload = None
        self.is_running = self.has_scanned = False

    def launch(self, changes_rate, is_mirrored):
        folder, world, fetched = self.folder, self.world, 0
        folder.path.mkdir(parents=True, exist_ok=True)
        self.is_running, self.upload, self.has_scanned = False, None, False
        if is_mirrored:
            fetched = self.fetch()
        step = max(folder.checkpoints.steps(), default=0)
        self.weights = weights_in(folder.path)[name_of(step)] if step else []
        now = next(world.clock)
        self.status = folder.status().with_id(folder.path)
        before = vars(self.status).get("rate", 0)
        rate = now if changes_rate else before
        changes = {"optimizer.lr": [before, rate]} if rate != before else {}
        launch = Launch(step=step, time=str(now), processes=1, threads=1, changes=changes, code="code")
        self.status = self.status.running(launch).replace(rate=rate, step=step, metrics={})
        if is_mirrored:
            self.upload = Upload(world, folder, keep=1, damaged=range(step + 1, fetched + 1))
            self.upload.claim(self.status)
        records = folder.launch(len(self.status.launches))
        records.mkdir(parents=True, exist_ok=True)
        (records / LAUNCH_RECORD).write_text(json.dumps(self.status.launch_record()))
        for path in (records, folder.path):
            (path / "config.yaml").write_text("seed: 0")
        folder.write_status(self.status)
        self.is_running = True

    def fetch(self):
        before, in_mirror = weights_in(self.folder.path), contents(self.world.run.path)
        ours = max((each for name, each in before.items() if name.startswith("step_")), key=len, default=[])
        theirs = self.world.results[-1] if self.world.results else []
        have_diverged = ours[: len(theirs)] != theirs[: len(ours)]
        try:
            fetched = fetch_run(self.world, self.folder, check=lambda copy: None)
        except Mistake as error:
            is_justified = isinstance(error, StoreError) or "another run" in str(error) or have_diverged
            assert is_justified or not self.world.run.status().is_written, error
            assert weights_in(self.folder.path) == before
            raise
        after = weights_in(self.folder.path)
        assert not have_diverged and all(each in after.values() for each in before.values())
        assert max(self.folder.checkpoints.steps(), default=0) >= max(len(ours), len(theirs))
        assert contents(self.world.run.path) == in_mirror
        return fetched

    def train(self):
        self.weights = [*self.weights, self.status.rate]
        step, best, store = len(self.weights), best_of(self.weights), self.folder.checkpoints
        (self.folder.path / "mine").mkdir(exist_ok=True)
        (self.folder.path / f"mine/{step}.txt").write_text("a file of the user")
        path = store.path(step)
        path.mkdir(parents=True)
        (path / "model.pt").write_text(json.dumps(self.weights))
        progress = {"step": step, "best": {"step": best}, "launch": len(self.status.launches)}
        torch.save({"progress": progress, "task": {}, "data": {"stream": None}}, path / "training.pt")
        write_manifest(path, {name: checksum(path / name) for name in ("model.pt", "training.pt")})
        if step % MILESTONE_EVERY == 0:
            (path / KEEP).touch()
        self.status = self.status.replace(saved=step, best={"step": best})
        self.folder.write_status(self.status)
        for old in set(store.steps()) - {step, best}:
            store.prune(old)

    def send(self):
        try:
            if not self.has_scanned:
                self.upload.scan(self.status)
            self.has_scanned = False
            assert self.upload.commit(self.status) >= self.status.saved
            assert self.world.run.status().mirrored >= self.status.saved
            self.has_scanned = True
        except Superseded:
            self.upload = None
            raise


def run_sequence(path, seed):
    rng, seen = random.Random(seed), Counter()
    world = World(path, rng)
    machines = [Machine(path / name, world) for name in ("first", "second")]
    for _ in range(50):
        machine = rng.choice(machines)
        world.requests_left = rng.randrange(25) if rng.random() < 0.25 else None
        [action] = rng.choices(["train", "send", "kill", "lose disk", "lose status"], [8, 6, 2, 1, 0.2])
        try:
            if not machine.is_running:
                is_mirrored = rng.random() < 0.85 or not machine.folder.status().launches
                machine.launch(changes_rate=rng.random() < 0.25, is_mirrored=is_mirrored)
            elif action == "train":
                for _ in range(rng.randint(1, 3)):
                    machine.train()
            elif action == "send" and machine.upload:
                machine.send()
                seen["uploads"] += 1
            elif action == "lose status" and not any(each.upload and each.is_running for each in machines):
                with suppress(FileNotFoundError):
                    (world.run.path / "status.json").unlink()
                    seen["lost statuses"] += 1
            elif action in ("kill", "lose disk"):
                machine.is_running = False
                if action == "lose disk":
                    shutil.rmtree(machine.folder.path)
        except (StoreError, Superseded) as error:
            seen[type(error).__name__] += 1
        except Mistake as error:
            seen["diverged" if "trained differently" in str(error) else "other refusals"] += 1
            if rng.random() < 0.5:  # The user gives up the disk's copy.
                shutil.rmtree(machine.folder.path)
    return seen


@pytest.mark.parametrize("part", range(4))
def test_no_sequence_of_bad_luck_loses_a_result_or_makes_a_false_claim(tmp_path, part):
    seen = Counter()
    for seed in range(part, int(os.environ.get("MIRROR_SEQUENCES", 24)), 4):
        (tmp_path / str(seed)).mkdir()
        print("sequence", seed)
        seen += run_sequence(tmp_path / str(seed), seed)
    print(seen)
    assert seen["uploads"] and seen["StoreError"] and seen["Superseded"]
