import shutil
import subprocess
from functools import cache

import pytest

from tests.harness import ROOT, Process


class Release:
    """A released commit's whole tree in `whole`, and its train.py and conf/ beside today's package in `mixed`."""

    def __init__(self, commit, folder):
        archive = subprocess.run(["git", "-C", ROOT, "archive", commit], capture_output=True)
        if archive.returncode:
            pytest.skip(f"needs a git clone that has commit {commit}")
        self.whole, self.mixed = folder / "whole", folder / "mixed"
        for tree in (self.whole, self.mixed):
            tree.mkdir()
            subprocess.run(["tar", "-x", "-C", tree], input=archive.stdout, check=True)
        shutil.rmtree(self.mixed / "scaffold")
        shutil.copytree(ROOT / "scaffold", self.mixed / "scaffold")

    def train(self, lab, *args, expect=0, mixed=False):
        tree = self.mixed if mixed else self.whole
        return Process(tree / "train.py", *args, cwd=lab.path, env={"PYTHONPATH": tree}, cold=True).wait(expect)


@pytest.fixture(scope="session")
def release_at(tmp_path_factory):
    return cache(lambda commit: Release(commit, tmp_path_factory.mktemp(commit)))
