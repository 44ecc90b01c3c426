"""Store one small interrupted run of each kind, made by a release's own code, for test_stored_runs.py.

    python -m tests.release.store 0.4         # after adding the release, and its new kinds, to kinds.py
    python -m tests.release.store --bitwise   # store all releases in a temporary folder, and resume with no tolerance

The archive stored_VERSION.tar.xz holds:

    program/           the release's train.py and conf/
    KIND/              a working directory, whose run or sweep `a` was stopped at step 7
    KIND/expected.pt   what the release reached with the same command when it was not stopped

This script needs the git history. The tests do not.
"""

import os

os.environ["OMP_NUM_THREADS"] = "1"  # as in the tests. torch reads this when it is imported.

import argparse
import hashlib
import json
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import torch

from tests.harness import ROOT, WARM, Process
from tests.release.kinds import COMMON, EXPERIMENT, KINDS, RELEASES, STOP, archive_of, final_state, jobs_in, rounding


def store(release, archive):
    with tempfile.TemporaryDirectory() as scratch:
        scratch = Path(scratch).resolve()
        code = scratch / "release"
        code.mkdir()
        tree = subprocess.check_output(["git", "-C", ROOT, "archive", RELEASES[release]])
        subprocess.run(["tar", "-x", "-C", code], input=tree, check=True)
        subprocess.run([sys.executable, "-m", "compileall", "-q", code / "scaffold"], check=True)

        stored = scratch / "stored"
        shutil.copytree(code / "conf", stored / "program/conf")
        shutil.copy(code / "train.py", stored / "program")
        for name, kind in KINDS.items():
            if kind.exists_in(release):
                print(release, name, flush=True)
                store_kind(release, kind, code, stored / name)
        remove_traces_of_this_machine(stored, scratch)
        with tarfile.open(archive, "w:xz") as file:
            for path in sorted(stored.iterdir()):
                file.add(path, path.name, filter=without_owner)


def store_kind(release, kind, code, folder):
    def train(*arguments, expect=0, **env):
        Process(code / "train.py", *arguments, cwd=folder, env=env, project=code).wait(expect)

    folder.mkdir()
    shutil.copy(EXPERIMENT, folder)
    if kind.parent:
        train("name=parent", *COMMON.split(), *kind.parent.split())
    train("name=whole", *kind.arguments(release), SAMPLES="samples.txt")
    train("name=a", f"stop_at={STOP}", *kind.arguments(release), expect="failure")

    expected = {
        "jobs": {name: final_state(job) for name, job in jobs_in(folder / "outputs/whole").items()},
        "samples": sorted((folder / "samples.txt").read_text().splitlines()),
        "rounding": rounding(),
    }
    torch.save(expected, folder / "expected.pt")
    (folder / "samples.txt").unlink()
    (folder / EXPERIMENT.name).unlink()
    for path in [*folder.glob("*/whole"), *folder.glob("__pycache__")]:
        shutil.rmtree(path)
    if (folder / "bucket").exists():  # Only the mirror is kept, as if the disk had been lost.
        shutil.rmtree(folder / "outputs")


def remove_traces_of_this_machine(stored, scratch):
    # The two paths have the same length, because the index of a sharded checkpoint is a pickle that holds one.
    real_path = bytes(scratch)
    neutral_path = b"/removed".ljust(len(real_path), b"_")
    new_checksums = {}
    files = [path for path in stored.rglob("*") if path.is_file() and not path.is_symlink()]
    for path in files:
        before = path.read_bytes()
        after = before.replace(real_path, neutral_path)
        if path.name == "env.txt":
            after = b"The description of the machine has been removed.\n"
        elif path.suffix == ".json":
            after = re.sub(rb'"host": "[^"]*"', b'"host": "removed"', after)
        if after != before:
            path.write_bytes(after)
            new_checksums[hashlib.sha256(before).hexdigest()] = hashlib.sha256(after).hexdigest()
        for trace in (ROOT, sys.prefix, sys.base_prefix, Path.home()):
            assert f"{trace}/".encode() not in after, f"{path} still names {trace}."
    for path in stored.rglob("checkpoint.json"):
        text = path.read_text()
        for checksum in json.loads(text)["sha256"].values():
            text = text.replace(checksum, new_checksums.get(checksum, checksum))
        path.write_text(text)


def without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def compare_bitwise(releases):
    """Store the releases' runs on this machine, so that rounding explains no difference, and run the tests on them."""
    with tempfile.TemporaryDirectory() as folder:
        for release in releases:
            store(release, Path(folder, archive_of(release).name))
        selection = " or ".join(releases)
        command = sys.executable, "-m", "pytest", "tests/release/test_stored_runs.py", "-k", selection
        return subprocess.run(command, cwd=ROOT, env=os.environ | {"BITWISE_ARCHIVES": folder}).returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("releases", nargs="*", metavar="VERSION", help=f"any of {', '.join(RELEASES)}")
    parser.add_argument("--bitwise", action="store_true")
    args = parser.parse_args()
    if not set(args.releases) <= set(RELEASES) or not (args.releases or args.bitwise):
        parser.error(f"Name one or more of the releases {', '.join(RELEASES)}.")
    # The fork server must not import today's package, so that a launch runs nothing but the release's code.
    WARM.set_forkserver_preload(["tests.release.kinds", "torch._dynamo", "torch.distributed.fsdp"])
    if args.bitwise:
        return compare_bitwise(args.releases or list(RELEASES))
    for release in args.releases:
        store(release, archive_of(release))
    return 0


if __name__ == "__main__":
    sys.exit(main())
