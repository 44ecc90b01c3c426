"""Connects the processes of a job, whether torchrun, srun or `distributed.nproc` started them."""

import ipaddress
import os
import re
import secrets
import socket
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Self

import torch
import torch.distributed as dist

USE_LIBUV = sys.platform != "win32"  # torch's builds for Windows lack libuv.
SIOCGIFADDR = 0x8915  # the ioctl that asks Linux for an interface's IPv4 address
LOCALHOST = "127.0.0.1"


@dataclass(frozen=True)
class RankInfo:
    """One rank's place in a job, and the address of the key-value store that the ranks share."""

    rank: int
    world_size: int
    local_rank: int
    host: str
    port: int
    prefix: str  # of this job's keys in the store
    timeout: float  # seconds

    def store(self) -> "dist.Store":
        """Connect to the store, and return the part of it that belongs to this job."""
        return dist.PrefixStore(self.prefix, self._connect())

    def lasting_store(self) -> "dist.Store":
        """Connect to the store, and return the part of it whose keys survive torchrun's restarts."""
        return dist.PrefixStore("scaffold", self._connect())

    def for_job(self, name: str) -> Self:
        """Return the same rank, with store keys that are separate from those of the launch's other jobs."""
        return replace(self, prefix=f"{self.prefix}/{name}")

    def _connect(self) -> "dist.Store":
        timeout = timedelta(seconds=self.timeout)
        return dist.TCPStore(self.host, self.port, timeout=timeout, use_libuv=USE_LIBUV)


def external_world_size() -> int:
    """Return the number of processes that torchrun or srun has started, or 0 if this process is on its own."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["WORLD_SIZE"])
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 0))
    if tasks <= 1 or _in_interactive_step():
        return 0
    return tasks


def rendezvous(timeout: float) -> tuple[RankInfo, "dist.Store"]:
    """Wait for the other processes of torchrun or srun. Keep the returned store: on rank 0, it may be the server."""
    if "RANK" not in os.environ:
        _set_torchrun_variables_from_slurm()
    os.environ.setdefault("USE_LIBUV", "1" if USE_LIBUV else "0")
    attempts = dist.rendezvous("env://", timeout=timedelta(seconds=timeout))
    store, rank, world_size = next(attempts)
    store = dist.PrefixStore("scaffold", store)
    rank_info = RankInfo(
        rank=rank,
        world_size=world_size,
        local_rank=int(os.environ.get("LOCAL_RANK", 0)),
        host=os.environ["MASTER_ADDR"],
        port=int(os.environ["MASTER_PORT"]),
        prefix=_agree_on_new_prefix(store, rank, world_size, timeout),
        timeout=timeout,
    )
    choose_gloo_interface(rank_info.store(), rank, world_size, rank_info.host)
    return rank_info, store


def local_ranks(count: int, timeout: float) -> tuple[list[RankInfo], "dist.Store"]:
    """Return the ranks for `count` processes on this machine, and the store's server. Keep that while they run."""
    server = dist.TCPStore(LOCALHOST, 0, is_master=True, wait_for_workers=False, use_libuv=USE_LIBUV)
    ranks = []
    for rank in range(count):
        rank_info = RankInfo(
            rank, world_size=count, local_rank=rank, host=LOCALHOST, port=server.port, prefix="job", timeout=timeout
        )
        ranks.append(rank_info)
    return ranks, server


@contextmanager
def process_group(rank_info: RankInfo | None, device: torch.device, timeout: float) -> Iterator[None]:
    """Initialize the default process group for the block. Without `rank_info`, it has only this process.

    CUDA tensors go through NCCL. All else goes through gloo, and so needs no synchronization with the GPU.
    """
    if rank_info is None:
        [rank_info], _store_server = local_ranks(1, timeout)
    backend = "gloo"
    if device.type == "cuda" and dist.is_nccl_available():  # Windows has no NCCL.
        backend = "cpu:gloo,cuda:nccl"
    dist.init_process_group(
        backend,
        store=rank_info.store(),
        rank=rank_info.rank,
        world_size=rank_info.world_size,
        timeout=timedelta(seconds=timeout),
    )
    yield
    # This is not in a `finally`, because after an error it could wait for ranks that never come.
    dist.destroy_process_group()


def _in_interactive_step() -> bool:
    """Return whether the command was typed into the shell of `srun --pty`, whose other tasks will not run it."""
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    if os.environ.get("SLURM_TASK_PID") == str(os.getpid()):  # srun has started this process itself.
        return False
    # The tasks of another srun, started from that shell, inherit the variable but have no terminal.
    try:
        terminal = os.open("/dev/tty", os.O_RDONLY)
    except OSError:
        return False
    os.close(terminal)
    return True


def _set_torchrun_variables_from_slurm() -> None:
    env = os.environ
    # Keep the first number of each bracket: gpu[03-05,09],cpu1 becomes gpu03,cpu1.
    nodes = re.sub(r"\[(\d+)[^]]*]", r"\1", env["SLURM_STEP_NODELIST"])
    first_node = nodes.split(",")[0]
    # Every task computes the same port, and other jobs and steps are unlikely to get that one.
    step_number = int(env["SLURM_JOB_ID"]) * 101 + int(env["SLURM_STEP_ID"])
    port = 20000 + step_number % 10000
    env.setdefault("MASTER_ADDR", first_node)
    env.setdefault("MASTER_PORT", str(port))
    env["WORLD_SIZE"] = str(external_world_size())
    env["RANK"] = env["SLURM_PROCID"]
    env["LOCAL_RANK"] = env["SLURM_LOCALID"]


def _agree_on_new_prefix(store: "dist.Store", rank: int, world_size: int, timeout: float) -> str:
    """Return a key prefix that only the running ranks know, since torchrun's store keeps earlier attempts' keys.

    Each rank posts a random token, and rank 0 answers under that token, so a stale answer is never read.
    """
    token = secrets.token_hex(8)
    if rank > 0:
        store.set(f"hello/{rank}", token)
        prefix = store.get(f"reply/{token}").decode()
        store.set(f"{prefix}/heard/{rank}", "")
        return prefix
    deadline = time.monotonic() + timeout
    for other in range(1, world_size):
        while not store.check([f"{token}/heard/{other}"]):
            their_token = store.get(f"hello/{other}").decode()
            store.set(f"reply/{their_token}", token)
            if time.monotonic() > deadline:
                raise TimeoutError(f"Rank {other} did not start within distributed.timeout={timeout} seconds.")
            time.sleep(0.005)
    return token


def choose_gloo_interface(store: "dist.Store", rank: int, world_size: int, first_host: str) -> None:
    """Point gloo at the interface that leads to the other nodes, if its default is unreachable from them.

    Every rank must call it.
    """
    own_address = _own_address_towards(first_host)
    store.set(f"address/{rank}", own_address)
    if sys.platform != "linux" or "GLOO_SOCKET_IFNAME" in os.environ or _own_name_is_reachable():
        return
    keys = [f"address/{other}" for other in range(world_size)]
    addresses = map(bytes.decode, store.multi_get(keys))
    external_addresses = list(filter(_is_external, addresses))
    if not external_addresses:  # All ranks are on this machine.
        return
    if not _is_external(own_address):
        own_address = _own_address_towards(external_addresses[0])
    interface = _interface_with(own_address)
    if interface:
        os.environ["GLOO_SOCKET_IFNAME"] = interface


def _own_address_towards(host: str) -> str:
    """Return this machine's IPv4 address on the route to `host`, or "" if there is no route."""
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((host, 9))  # For UDP, this only looks up the route and sends nothing.
            return probe.getsockname()[0]
    except OSError:
        return ""


def _own_name_is_reachable() -> bool:
    """Return whether this machine's host name, which gloo uses by default, leads to an address that others can use."""
    try:
        family, _, _, _, address = socket.getaddrinfo(socket.gethostname(), None)[0]
        with socket.socket(family) as probe:
            probe.bind(address)  # This fails if no interface of this machine has the address.
    except OSError:
        return False
    return _is_external(str(address[0]))


def _is_external(address: str) -> bool:
    """Return whether an address is neither empty nor a loopback address."""
    return bool(address) and not ipaddress.ip_address(address).is_loopback


def _interface_with(address: str) -> str | None:
    """Return the name of the network interface that has this IPv4 address, if any. This works only on Linux."""
    import fcntl

    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            request = struct.pack("256s", name.encode())
            try:
                answer = fcntl.ioctl(probe, SIOCGIFADDR, request)
            except OSError:  # The interface has no IPv4 address.
                continue
            if socket.inet_ntoa(answer[20:24]) == address:
                return name
    return None
