"""Two nodes and a real Slurm, all on this machine and inside network namespaces."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.harness import LAB, ROOT, TRAIN, Process, assert_same_run, processes_in, status, until

pytestmark = pytest.mark.slow
RANKS = "distributed.nproc=2"
LONG = "steps=1500", "every={log:7,eval:500,save:50}"


def sh(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout.strip()


@contextmanager
def two_hosts():
    """The commands that enter each of two namespaces, which are joined at 10.77.0.1 and 10.77.0.2."""
    names = [f"scaffold{os.getpid()}-{index}" for index in (0, 1)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("needs root and iproute2, for network namespaces")
    sh("ip", "netns", "add", names[1])
    try:
        sh("ip", "link", "add", "wire", "netns", names[0], "type", "veth", "peer", "wire", "netns", names[1])
        for index, name in enumerate(names):
            sh("ip", "-n", name, "address", "add", f"10.77.0.{index + 1}/24", "dev", "wire")
            for device in ("lo", "wire"):
                sh("ip", "-n", name, "link", "set", device, "up")
        yield [("nsenter", f"--net=/run/netns/{name}") for name in names]  # `ip netns exec` would hide the cgroups
    finally:
        for name in names:
            sh("ip", "netns", "delete", name)


def test_losing_one_of_two_nodes_loses_nothing(lab, reference):
    def launch(hosts):
        flags = "--nnodes=2", "--master-addr=10.77.0.1", "--master-port=29500"
        torchrun = sys.executable, "-m", "torch.distributed.run", *flags
        options = {"cwd": lab.path, "env": {"GLOO_SOCKET_IFNAME": "wire"}, "cold": True}
        job = TRAIN, *LAB, "name=a", "distributed.timeout=20", *LONG
        return [Process(*enter, *torchrun, f"--node-rank={rank}", *job, **options) for rank, enter in enumerate(hosts)]

    with two_hosts() as hosts:
        survivor, lost = launch(hosts)
        until((lab["a"] / "checkpoints/latest").exists, explain=lambda: survivor.output)
        sh(*hosts[1], "ip", "link", "set", "wire", "down")  # so that not even a reset arrives
        lost.send(signal.SIGKILL)
        assert "Rank 1 is gone" in survivor.wait("failure").output
        until(lambda: not processes_in(lab.path))
        assert status(lab["a"])["status"] == "failed"
        sh(*hosts[1], "ip", "link", "set", "wire", "up")
        for each in launch(hosts):
            each.wait()
    assert status(lab["a"])["launches"][1]["step"] > 0
    assert_same_run(lab["a"], reference(RANKS, *LONG), unverified=[2])


def test_an_elastic_job_goes_on_with_the_surviving_node_to_a_bitwise_identical_result(lab, reference):
    """No interface is named for gloo, and this machine's name leads to neither node."""
    args = "determinism=exact", "batch.micro=8", "distributed.timeout=20", *LONG

    def launch(number, enter):
        flags = "--nnodes=1:2", "--max-restarts=3", "--rdzv-backend=c10d", "--rdzv-endpoint=10.77.0.1:29400"
        flags += f"--rdzv-conf=is_host={int(number == 0)},last_call_timeout=8", f"--local-addr=10.77.0.{number + 1}"
        command = *enter, sys.executable, "-m", "torch.distributed.run", *flags, TRAIN, *LAB, "name=a", *args
        return Process(*command, cwd=lab.path, cold=True)

    def has_saved_on_two():
        if not (lab["a"] / "checkpoints/latest").exists():
            return False
        launch = status(lab["a"])["launches"][-1]
        return launch["processes"] == 2 and status(lab["a"]).get("saved", 0) > launch["step"]

    with two_hosts() as hosts:
        survivor, lost = (launch(*numbered) for numbered in enumerate(hosts))
        until(has_saved_on_two, 120, lambda: survivor.output + lost.output)
        lost.send(signal.SIGKILL)
        survivor.wait(timeout=240)
    assert [launch["processes"] for launch in status(lab["a"])["launches"]][-2:] == [2, 1]
    assert_same_run(lab["a"], reference(*args), unverified=[2, 3])


@pytest.fixture
def slurm(tmp_path_factory):
    """The words that run a command against a one-node Slurm."""
    if not all(map(shutil.which, ("slurmctld", "slurmd", "munged", "sbatch"))):
        pytest.skip("needs slurmctld, slurmd, slurm-client and munge")
    home, host = tmp_path_factory.mktemp("slurm"), socket.gethostname().split(".")[0]
    (home / "key").write_bytes(os.urandom(128))
    (home / "key").chmod(0o600)
    (home / "slurm.conf").write_text(f"""
        ClusterName=test
        SlurmctldHost={host}(127.0.0.1)
        AuthInfo=socket={home}/munge,cred_expire=10
        CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
        ProctrackType=proctrack/linuxproc
        TaskPlugin=task/none
        SelectType=select/cons_tres
        SelectTypeParameters=CR_CPU
        SchedulerParameters=sched_interval=1,batch_sched_delay=0
        SlurmdParameters=config_overrides
        StateSaveLocation={home}/state
        SlurmdSpoolDir={home}/spool
        SlurmctldPidFile={home}/controller.pid
        SlurmdPidFile={home}/node.pid
        NodeName=localhost NodeHostname={host} NodeAddr=127.0.0.1 CPUs=4
        PartitionName=all Nodes=localhost Default=YES State=UP
    """)
    with two_hosts() as (enter, _):
        path = f"PATH={Path(sys.executable).parent}:{os.environ['PATH']}"
        words = *enter, "env", f"SLURM_CONF={home}/slurm.conf", "GLOO_SOCKET_IFNAME=lo", path
        munge = [f"--{kind}-file={home}/munge.{kind}" for kind in ("pid", "log", "seed")]
        munged = "munged", "-F", "-f", f"--socket={home}/munge", f"--key-file={home}/key", *munge
        daemons = [Process(*words, *munged, cwd=home, cold=True)]
        try:
            until((home / "munge").exists, explain=lambda: daemons[0].output)
            daemons += [Process(*words, each, "-D", cwd=home, cold=True) for each in ("slurmctld", "slurmd")]
            until(lambda: sh(*words, "sinfo", "-ho%t") == "idle", explain=lambda: [each.output for each in daemons])
            yield words
            sh(*words, "scancel", "--partition=all")
            until(lambda: not sh(*words, "squeue", "-h"))
        finally:
            for daemon in reversed(daemons):
                daemon.send(signal.SIGTERM)
                daemon.wait(None)


@pytest.mark.parametrize("request_", ["scancel --signal=USR1", "scontrol requeue"])  # at the time limit; a preemption
def test_a_requeued_job_continues_in_the_same_folder_with_the_code_that_it_began_with(lab, reference, slurm, request_):
    (lab.path / "train.py").symlink_to(TRAIN)
    (lab.path / "mine.py").write_text("from parts import Net\n")
    sizes = "--nodes=1", "--ntasks-per-node=2", "--cpus-per-task=1", "--gpus-per-node=0"
    job = sh(
        *slurm,
        "sbatch",
        "--parsable",
        *sizes,
        ROOT / "slurm.sbatch",
        *LAB,
        *LONG,
        "model._target_=mine.Net",
        cwd=lab.path,
    )

    def said():
        return (lab.path / f"slurm-{job}.out").read_text()

    until(lambda: list(lab.outputs.glob("*/*/checkpoints/latest")), explain=said)
    (lab.path / "mine.py").write_text("import torch\nfrom parts import Net\ntorch.nn.Tanh = torch.nn.ReLU\n")
    sh(*slurm, *request_.split(), job)
    until(lambda: "Restarts=1" in sh(*slurm, "scontrol", "show", "job", job), explain=said)
    until(lambda: not sh(*slurm, "squeue", "-h"), 240, said)
    [run] = lab.runs()
    assert "Stopped after step" in said() and "Running the recorded code" in said()
    assert [launch["processes"] for launch in status(run)["launches"]] == [2, 2]
    assert_same_run(run, reference(RANKS, *LONG), unverified=[2])


def test_submitit_requeues_a_job_at_its_time_limit_and_it_continues(lab, reference, slurm):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    limits = "launcher=slurm", "hydra.launcher.timeout_min=2", "hydra.launcher.signal_delay_s=70"
    command = *slurm, sys.executable, TRAIN, *LAB, "-m", "name=s", "seed=0,1", *limits
    sweep = Process(*command, cwd=lab.path, env={"TRIP": "dawdle@7", "TRIP_SEED": 1, "ONCE": "once"}, cold=True)
    sweep.wait(timeout=400)
    quick, slow = lab.runs()
    assert [launch["step"] for launch in status(slow)["launches"]] == [0, 7]
    assert_same_run(quick, reference())
    assert_same_run(slow, reference("seed=1"))
    assert [row["status"] for row in json.loads(lab.scaffold("runs", "--json").output)] == ["finished"] * 2
