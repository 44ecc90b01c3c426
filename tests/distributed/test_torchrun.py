import signal
import socket
import sys
import time

import pytest
import yaml

from tests.harness import LAB, SCRIPTS, TRAIN, Process, assert_same_run, processes_in, status, until

LOCAL = "--standalone --local-addr=127.0.0.1 --nproc-per-node=2"
RANKS = "distributed.nproc=2"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def node(rank, port, *args, cwd, **env):
    """A rank with the variables that torchrun would give it, as if on a node of its own."""
    cwd.mkdir(exist_ok=True)
    env |= {"RANK": rank, "WORLD_SIZE": 2, "LOCAL_RANK": 0, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    return Process(TRAIN, *LAB, *args, cwd=cwd, env=env)


@pytest.mark.slow
def test_an_elastic_restart_continues_in_the_same_unnamed_folder(lab, reference):
    output = lab.torchrun(f"{LOCAL} --max-restarts=1", TRIP="SIGKILL@11#1", ONCE="once").wait().output
    [run] = lab.runs()
    assert (len(status(run)["launches"]), output.count("Run folder:")) == (2, 1)
    assert_same_run(run, reference(RANKS), unverified=[2])


@pytest.mark.slow
def test_a_late_rank_shares_the_folder_and_the_random_seed(lab, reference):
    port = free_port()
    first = node(0, port, "seed=null", cwd=lab.path)
    time.sleep(1.5)
    assert node(1, port, "seed=null", cwd=lab.path).wait().output == ""
    first.wait()
    [run] = lab.runs()
    assert_same_run(run, reference(RANKS, f"seed={yaml.safe_load((run / 'config.yaml').read_text())['seed']}"))
    assert (run / "env.txt").read_text().count("Platform") == 2


def test_ranks_whose_configs_differ_raise(lab):
    port = free_port()
    ranks = [node(rank, port, f"optimizer.lr={rank}", cwd=lab.path) for rank in (0, 1)]
    assert "different configs: optimizer.lr (0 -> 1)" in "".join(each.wait(2).output for each in ranks)
    assert lab.runs() == []


@pytest.mark.slow
def test_with_no_shared_disk_ddp_resumes_and_fsdp_says_why_it_cannot(lab, reference):
    def both(*args, expect):
        port = free_port()
        ranks = [node(rank, port, *args, cwd=lab.path / f"disk{rank}") for rank in (0, 1)]
        return "".join(each.wait(expect).output for each in ranks)

    both("name=a", "stop_at=7", expect=75)
    both("name=a", expect=0)
    assert_same_run(lab.path / "disk0/outputs/a", reference(RANKS))
    assert "does not share a disk" in both("name=b", "distributed=fsdp", expect=2)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_torchrun_leaves_no_rank_and_loses_nothing(lab, reference, number):
    args = "steps=600", "every={log:7,eval:200,save:50}"
    launcher = lab.torchrun(LOCAL, "name=a", "batch.workers=1", *args)
    until((lab["a"] / "checkpoints/latest").exists)
    launcher.send(number)
    launcher.wait("failure")
    until(lambda: not processes_in(lab.path), timeout=10)
    assert status(lab["a"])["status"] == ("interrupted" if number == signal.SIGTERM else "running")
    lab.torchrun(LOCAL, "name=a", *args).wait()
    assert_same_run(lab["a"], reference(RANKS, *args), unverified=[2])


@pytest.mark.slow
def test_ranks_that_were_still_importing_when_torchrun_was_killed_do_not_wait_for_the_next_one(lab):
    launcher = lab.torchrun(LOCAL, script=SCRIPTS / "outlives_its_parent.py")
    until(lambda: len(list(lab.path.glob("importing_*"))) == 2)
    launcher.send(signal.SIGKILL)
    until(lambda: not processes_in(lab.path))
    assert "Traceback" not in launcher.output
    assert lab.runs() == []


@pytest.mark.slow
def test_ranks_started_by_hand_under_nohup_outlive_their_shell(lab, reference):
    script = 'for rank in 0 1; do RANK=$rank nohup "$@" & done; until [ -e outputs/a ]; do sleep 0.01; done'
    env = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    command = sys.executable, TRAIN, *LAB, "name=a"
    Process("sh", "-c", script, "sh", *command, cwd=lab.path, env=env, cold=True).wait()
    until(lambda: not processes_in(lab.path), timeout=120)
    assert_same_run(lab["a"], reference(RANKS))


@pytest.mark.slow
@pytest.mark.parametrize("rendezvous", ["static", "c10d"])
def test_a_sweep_on_two_nodes_goes_on_past_a_job_that_fails_on_one_rank(lab, reference, rendezvous):
    port, nodes = free_port(), []
    for rank in (0, 1):
        flags = f"--node-rank={rank} --master-addr=127.0.0.1 --master-port={port}"
        if rendezvous == "c10d":
            flags = f"--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:{port} --local-addr=127.0.0.1"
        nodes.append(lab.torchrun(f"--nnodes=2 {flags}", "-m", "seed=0,1,2", TRIP="raise@7#1", TRIP_SEED=1))
    for each in nodes:
        each.wait("failure")
    assert [status(run)["status"] for run in lab.runs()] == ["finished", "failed", "finished"]
    assert_same_run(lab.runs()[2], reference(RANKS, "seed=2"))
