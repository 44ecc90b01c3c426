"""A command that is told to stop ends its programs, and then removes its scratch folder."""

import signal

import pytest

from tests.harness import LAB, Process, processes_in, until

pytestmark = pytest.mark.slow
PLAIN = *LAB, "task._target_=research.Plain"


def start(lab, command, *overrides, **env):
    arguments = [*PLAIN, *overrides]
    if command == "reproduce":
        lab.train("name=first", "steps=1", *overrides)
        arguments = [lab["first"]]
    (temporary := lab.path / "temporary").mkdir()
    return Process("-m", "scaffold", command, *arguments, cwd=lab.path, env={"TMPDIR": temporary, **env}, cold=True)


def scratch_folders(lab):
    return [*lab.path.glob("temporary/check-*"), *lab.path.glob("temporary/reproduce-*")]


@pytest.mark.parametrize(("number", "group"), [(signal.SIGTERM, False), (signal.SIGINT, True)])
def test_a_stop_during_training_on_two_processes_is_no_failed_promise_and_leaves_nothing(lab, number, group):
    process = start(lab, "check", "distributed.nproc=2")
    until(lambda: any(lab.path.glob("temporary/check-*/*/run/status.json")), explain=lambda: process.output)
    process.send(number, group)
    assert process.wait(128 + number).output == ""
    assert scratch_folders(lab) == []
    until(lambda: not processes_in(lab.path), timeout=10)


def test_the_folder_is_removed_only_when_the_children_of_the_rerun_have_ended(lab):
    started, ended = lab.path / "started", lab.path / "ended"
    late = 'touch "$STARTED"; sleep 1; mkdir -p "$0/late"; touch "$ENDED"'
    (lab.path / "lingering.py").write_text(
        "import os, subprocess, sys\n"
        "from parts import Net\n"
        "if 'STARTED' in os.environ:\n"
        f"    subprocess.run(['sh', '-c', {late!r}, sys.argv[1].removeprefix('resume=')])\n"
    )
    process = start(lab, "reproduce", "model._target_=lingering.Net", STARTED=started, ENDED=ended)
    until(started.exists, explain=lambda: process.output)
    process.send(signal.SIGTERM)
    assert "Traceback" not in process.wait(128 + signal.SIGTERM).output
    until(ended.exists)
    assert scratch_folders(lab) == []


def test_a_stop_does_not_wait_for_a_server_that_the_script_has_started(lab):
    script = lab.path / "serving.py"
    script.write_text('import subprocess\nsubprocess.run(["sh", "-c", "touch serving; exec sleep 600"])\n')
    process = start(lab, "check", f"--script={script}")
    until((lab.path / "serving").exists, explain=lambda: process.output)
    process.send(signal.SIGTERM)
    process.wait(128 + signal.SIGTERM, timeout=40)
    assert scratch_folders(lab) == []
