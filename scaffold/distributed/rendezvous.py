"""How processes find each other: under torchrun, under srun, or started by `distributed.nproc`."""

import ipaddress
import os
import re
import secrets
import socket
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Self

import torch
import torch.distributed as dist

USE_LIBUV = sys.platform != "win32"  # torch's builds for Windows lack it.
SIOCGIFADDR = 0x8915  # asks Linux for an interface's IPv4 address


@dataclass(frozen=True)
class RankInfo:
    """One rank's place in a job, and the address of the key-value store that the ranks share."""

    rank: int
    world_size: int
    local_rank: int
    host: str
    port: int
    prefix: str  # of this job's keys in the store
    timeout: float

    def store(self) -> "dist.Store":
        return dist.PrefixStore(self.prefix, self._connect())

    def lasting_store(self) -> "dist.Store":
        """Keys that last through torchrun's restarts."""
        return dist.PrefixStore("scaffold", self._connect())

    def for_job(self, name: str) -> Self:
        """The same rank, with keys apart from those of the launch's other jobs."""
        return replace(self, prefix=f"{self.prefix}/{name}")

    def _connect(self) -> "dist.Store":
        return dist.TCPStore(self.host, self.port, timeout=timedelta(seconds=self.timeout), use_libuv=USE_LIBUV)


def external_world_size() -> int:
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["WORLD_SIZE"])
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 0))
    return tasks if tasks > 1 and not _in_interactive_step() else 0


def rendezvous(timeout: float) -> tuple[RankInfo, "dist.Store"]:
    """Wait for the other processes of torchrun or srun. Keep the returned store: on rank 0 it may be the server."""
    if "RANK" not in os.environ:
        _set_torchrun_variables_from_slurm()
    os.environ.setdefault("USE_LIBUV", str(int(USE_LIBUV)))
    store, rank, world_size = next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout)))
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
    """Ranks for `count` processes on this machine, and the store's server, to keep while they run."""
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False, use_libuv=USE_LIBUV)
    ranks = [RankInfo(rank, count, rank, "127.0.0.1", server.port, "job", timeout) for rank in range(count)]
    return ranks, server


@contextmanager
def process_group(rank_info: RankInfo | None, device: torch.device, timeout: float) -> Iterator[None]:
    """The default group: NCCL for CUDA tensors, and gloo for the rest, which then costs no device sync."""
    if rank_info is None:
        [rank_info], _store_server = local_ranks(1, timeout)
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo",  # Windows lacks it.
        store=rank_info.store(),
        rank=rank_info.rank,
        world_size=rank_info.world_size,
        timeout=timedelta(seconds=timeout),
    )
    yield
    dist.destroy_process_group()  # Not in a `finally`: after an error it could wait for ranks that never come.


def _in_interactive_step() -> bool:
    """Whether this was typed into the shell of `srun --pty`, whose other tasks are not going to run it."""
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_TASK_PID") == str(os.getpid()):
        return False
    with suppress(OSError):  # The tasks of a further srun from that shell inherit the variable, but no terminal.
        os.close(os.open("/dev/tty", os.O_RDONLY))
        return True
    return False


def _set_torchrun_variables_from_slurm() -> None:
    env = os.environ
    nodes = re.sub(r"\[(\d+)[^]]*]", r"\1", env["SLURM_STEP_NODELIST"])  # gpu[03-05,09],cpu1 becomes gpu03,cpu1
    port = 20000 + (int(env["SLURM_JOB_ID"]) * 101 + int(env["SLURM_STEP_ID"])) % 10000
    env.setdefault("MASTER_ADDR", nodes.split(",")[0])
    env.setdefault("MASTER_PORT", str(port))
    env.update(WORLD_SIZE=str(external_world_size()), RANK=env["SLURM_PROCID"], LOCAL_RANK=env["SLURM_LOCALID"])


def _agree_on_new_prefix(store: "dist.Store", rank: int, world_size: int, timeout: float) -> str:
    """A key prefix that only the ranks alive now know. torchrun's store still holds the keys of earlier attempts.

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
    """If gloo would not be reachable, give it the interface that leads to the other nodes. Every rank must call it."""
    store.set(f"address/{rank}", _own_address_towards(first_host))
    if sys.platform != "linux" or "GLOO_SOCKET_IFNAME" in os.environ or _own_name_is_reachable():
        return
    addresses = [text.decode() for text in store.multi_get([f"address/{other}" for other in range(world_size)])]
    if remote := next((address for address in addresses if address and not _is_loopback(address)), None):
        own_address = addresses[rank] if addresses[rank] and not _is_loopback(addresses[rank]) else None
        if interface := _interface_with(own_address or _own_address_towards(remote)):
            os.environ["GLOO_SOCKET_IFNAME"] = interface


def _own_address_towards(host: str) -> str:
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))  # For UDP this only looks up the route; nothing is sent.
        return probe.getsockname()[0]
    return ""


def _own_name_is_reachable() -> bool:
    with suppress(OSError):
        family, _, _, _, address = socket.getaddrinfo(socket.gethostname(), None)[0]
        with socket.socket(family) as probe:
            probe.bind(address)  # This fails if the name leads to an address that no interface here has.
        return not _is_loopback(str(address[0]))
    return False


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _interface_with(address: str) -> str | None:
    import fcntl

    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # It has no IPv4 address.
                answer = fcntl.ioctl(probe, SIOCGIFADDR, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(answer[20:24]) == address:
                    return name
    return None
