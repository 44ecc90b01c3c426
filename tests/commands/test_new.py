"""`scaffold new`, and the library as an installed package."""

import hashlib
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.harness import ROOT, Process, status

INSTALL_INTO = sys.executable, "-m", "pip", "install", "--no-deps", "--target"


def test_a_new_project_trains_with_its_own_config_from_any_folder(lab):
    lab.scaffold("new", "My Paper")
    project = lab.path / "My Paper"
    assert sum(len(path.read_text().splitlines()) for path in project.rglob("*.py")) < 300
    assert '"torch-scaffold @ ' in (project / "pyproject.toml").read_text()
    with (project / "conf/config.yaml").open("a") as file:
        file.write("note: mine\n")
    # A new interpreter would put the script's folder on the import path. The much faster forked process does not.
    script = project / "train.py"
    script.write_text(f"import sys\nsys.path.insert(0, {str(project)!r})\n{script.read_text()}")
    Process(script, "name=a", "debug=quick", "note=x", cwd=lab.path).wait()
    assert "my_paper.model.Model" in (lab["a"] / "config.yaml").read_text()
    assert "untracked/my_paper/task.py" in {
        str(path.relative_to(lab["a"] / "code")) for path in lab["a"].glob("code/**/*")
    }
    assert "is not empty" in lab.scaffold("new", project, expect=2).output
    lab.scaffold("new", "torch")
    assert (lab.path / "torch/project_torch/model.py").exists()


@pytest.fixture
def run(tmp_path):
    """Return a function that runs a command without this clone on its import path, and returns its stdout."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git clone")
    env = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "MAKEFLAGS", "ARGS")}
    env["PIP_COMPILE"] = "false"  # Compiling all of torch is most of the time that an install takes.

    def run(*command, cwd=tmp_path, **more):
        done = subprocess.run(command, cwd=cwd, env=env | more, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.mark.slow
def test_a_project_made_from_a_git_install_passes_its_two_commands_in_a_new_environment(tmp_path, run):
    run(*INSTALL_INTO, "library", f"git+{ROOT.as_uri()}")
    run(sys.executable, "-m", "scaffold", "new", "paper", PYTHONPATH="library")
    project = tmp_path / "paper"
    pin = "@" + run("git", "rev-parse", "HEAD", cwd=ROOT).strip()
    assert pin in (project / "pyproject.toml").read_text()
    run("make", "train", "test", cwd=project)
    [folder] = project.glob("outputs/*/*")
    assert status(folder)["metrics"]["test/accuracy"] > 0.9
    assert pin in (folder / "code/source.json").read_text()
    assert "bit-identical" in run(project / ".venv/bin/scaffold", "reproduce", folder, cwd=project)
    shutil.rmtree(project / ".venv")


@pytest.mark.slow
def test_a_project_made_from_a_wheel_pins_its_checksum_and_trains(tmp_path, run):
    """The test above installs all dependencies. This one installs only the library, and borrows the rest."""
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", ROOT)
    [wheel] = tmp_path.glob("dist/*.whl")
    run(*INSTALL_INTO, "library", wheel)
    run(sys.executable, "-m", "scaffold", "new", "paper", PYTHONPATH="library")
    project = tmp_path / "paper"
    [requirement] = re.findall(r'"(torch-scaffold @ .*?)"', (project / "pyproject.toml").read_text())
    pin = f"whl#sha256={hashlib.sha256(wheel.read_bytes()).hexdigest()}"
    assert requirement.endswith(pin)

    pinned = tmp_path / "pinned"
    run(*INSTALL_INTO, pinned, requirement)
    run(sys.executable, "train.py", "name=a", cwd=project, PYTHONPATH=pinned)
    assert status(project / "outputs/a")["metrics"]["test/accuracy"] > 0.9
    assert pin in (project / "outputs/a/code/source.json").read_text()
    # Outside a project, the package trains its own example.
    run(pinned / "bin/scaffold", "train", "name=a", "epochs=10", PYTHONPATH=pinned)
    assert status(tmp_path / "outputs/a")["metrics"]["val/accuracy"] >= 0.97
