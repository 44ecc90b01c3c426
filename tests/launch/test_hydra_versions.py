"""The other tests run on the pinned Hydra 1.3. This runs those that lean on Hydra most on the newest 1.4."""

import os
import subprocess
import sys

import pytest

from tests.harness import ROOT

WITHOUT_PLUGINS = "not (joblib or optuna or browser)"  # The pinned plugins are those for Hydra 1.3.


@pytest.mark.slow
def test_configs_sweeps_and_commands_work_on_hydra_1_4(tmp_path):
    install = "pip", "install", "--quiet", "--target", tmp_path / "site", "hydra-core>=1.4.0rc1,<1.5"
    subprocess.run([sys.executable, "-m", *install], check=True)
    tests = (
        "tests/config",
        "tests/launch/test_sweep.py",
        "tests/launch/test_hydra_idioms.py",
        "tests/commands/test_tools.py",
    )
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    version = subprocess.check_output([sys.executable, "-c", "import hydra; print(hydra.__version__)"], env=env)
    assert version.startswith(b"1.4")
    command = sys.executable, "-m", "pytest", *tests, "-k", WITHOUT_PLUGINS, "-q", "--basetemp", tmp_path / "runs"
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr
