"""How processes find each other: under torchrun, under srun, or started by `distributed.nproc`."""

import os
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Self

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Seat:
    """One rank's place in a job, and the address of the store that the ranks share."""

    host: str
    port: int
    prefix: str
    timeout: float
    rank: int
    size: int
    local_rank: int

    def store(self, lasting: bool = False) -> "dist.Store":
        """This job's keys or, if `lasting`, those that every attempt of the launch shares."""
        client = dist.TCPStore(self.host, self.port, timeout=timedelta(seconds=self.timeout))
        return dist.PrefixStore("scaffold" if lasting else self.prefix, client)

    def within(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}/{name}")


def launched_size() -> int:
    """How many processes torchrun or srun started; 0 under neither."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["WORLD_SIZE"])
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 0))
    return tasks if tasks > 1 else 0


def meet(timeout: float) -> tuple[Seat, "dist.Store"]:
    """Wait for the launcher's other processes. Keep the store: on rank 0 it may be the server."""
    env = os.environ
    if "RANK" not in env:
        first_node = re.sub(r"\[(\d+)[^]]*]", r"\1", env["SLURM_STEP_NODELIST"]).split(",")[0]
        port = 20000 + (int(env["SLURM_JOB_ID"]) * 101 + int(env["SLURM_STEP_ID"])) % 10000
        env.setdefault("MASTER_ADDR", first_node)
        env.setdefault("MASTER_PORT", str(port))
        env.update(WORLD_SIZE=str(launched_size()), RANK=env["SLURM_PROCID"], LOCAL_RANK=env["SLURM_LOCALID"])
    store, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout)))
    store = dist.PrefixStore("scaffold", store)
    address = env["MASTER_ADDR"], int(env["MASTER_PORT"])
    prefix = _fresh_prefix(store, rank, size, timeout)
    return Seat(*address, prefix, timeout, rank, size, int(env.get("LOCAL_RANK", 0))), store


def host(size: int, timeout: float) -> tuple[list[Seat], "dist.Store"]:
    """Seats for `size` processes on this machine, and the server to keep while they run."""
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    return [Seat("127.0.0.1", server.port, "job", timeout, rank, size, rank) for rank in range(size)], server


@contextmanager
def process_group(seat: Seat | None, device: torch.device, timeout: float) -> Iterator[None]:
    """The default group: NCCL for CUDA tensors, and gloo for the rest, which then costs no device sync."""
    store, rank, size = (seat.store(), seat.rank, seat.size) if seat else (dist.HashStore(), 0, 1)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=timeout))
    yield
    dist.destroy_process_group()  # Not after an error: it could wait for ranks that will never come.


def _fresh_prefix(store: "dist.Store", rank: int, size: int, timeout: float) -> str:
    """A word that the ranks alive now agree on. torchrun's store still holds the keys of earlier attempts."""
    word = secrets.token_hex(8)
    if rank > 0:
        store.set(f"hello/{rank}", word)
        word = store.get(f"reply/{word}").decode()
        store.set(f"{word}/heard/{rank}", "")
        return word
    deadline = time.monotonic() + timeout
    for other in range(1, size):
        while not store.check([f"{word}/heard/{other}"]):
            store.set(f"reply/{store.get(f'hello/{other}').decode()}", word)
            if time.monotonic() > deadline:
                raise TimeoutError(f"Rank {other} did not start within distributed.timeout={timeout} seconds.")
            time.sleep(0.005)
    return word
