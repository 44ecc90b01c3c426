"""`scaffold new`, and the library as an installed package."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.harness import ROOT, Process, status


def test_a_new_project_trains_with_its_own_config_from_any_folder(lab):
    lab.scaffold("new", "My Paper")
    project = lab.path / "My Paper"
    assert sum(len(path.read_text().splitlines()) for path in project.rglob("*.py")) < 300
    assert '"torch-scaffold @ ' in (project / "pyproject.toml").read_text()
    with (project / "conf/config.yaml").open("a") as file:
        file.write("note: mine\n")
    Process(
        project / "train.py", "name=a", "debug=quick", "note=x", cwd=lab.path, env={"PYTHONPATH": ROOT}, cold=True
    ).wait()
    assert "my_paper.model.Model" in (lab["a"] / "config.yaml").read_text()
    assert "untracked/my_paper/task.py" in {
        str(path.relative_to(lab["a"] / "code")) for path in lab["a"].glob("code/**/*")
    }
    assert "is not empty" in lab.scaffold("new", project, expect=2).output
    lab.scaffold("new", "torch")
    assert (lab.path / "torch/project_torch/model.py").exists()


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_project_made_from_an_installed_library_passes_its_two_commands_in_a_new_environment(tmp_path, source):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git clone")
    env = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "MAKEFLAGS", "ARGS")}
    env["PIP_COMPILE"] = "false"  # Compiling all of torch is most of the time that an install takes.

    def run(*command, cwd=tmp_path, **more):
        done = subprocess.run(command, cwd=cwd, env=env | more, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", ROOT)
        [package] = tmp_path.glob("dist/*.whl")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", "library", package)
    run(sys.executable, "-m", "scaffold", "new", "paper", PYTHONPATH="library")
    project = tmp_path / "paper"
    pin = "whl#sha256=" if source == "wheel" else "@" + run("git", "rev-parse", "HEAD", cwd=ROOT).strip()
    assert pin in (project / "pyproject.toml").read_text()
    run("make", "train", "test", cwd=project)
    [folder] = project.glob("outputs/*/*")
    assert status(folder)["metrics"]["test/accuracy"] > 0.9
    assert pin in (folder / "code/source.json").read_text()
    scaffold = project / ".venv/bin/scaffold"
    if source == "git":
        assert "bit-identical" in run(scaffold, "reproduce", folder, cwd=project)
    else:  # Outside a project, the package trains its own example.
        (project / "pyproject.toml").unlink()
        run(scaffold, "train", "name=a")
        assert status(tmp_path / "outputs/a")["metrics"]["val/accuracy"] >= 0.97
    shutil.rmtree(project / ".venv")
