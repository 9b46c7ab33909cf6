"""The ranks of a job: joining them, and the few collectives that the rest of the package uses."""

import contextlib
import itertools
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from mlip.errors import TrainingError, UserError
from mlip.parallel.launcher import LOOPBACK, Launch
from mlip.parallel.watchdog import Watchdog

T = TypeVar("T")

_meetings = itertools.count()  # torchrun's store outlives a meeting, and a script may train more than once


@dataclass(frozen=True)
class World:
    """With the defaults: one process on the CPU, whose collectives do nothing."""

    rank: int = 0
    size: int = 1
    ranks_on_node: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Add `tensor` over the ranks, in place where it is on this rank's device."""
        if self.size == 1:
            return tensor
        total = tensor.to(self.device)
        dist.all_reduce(total)
        return total.to(tensor.device)

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, on every rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def on_main(self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0 alone. All ranks get its result, or raise its explained error."""
        outcome: list[Any] = [None, None]
        if self.is_main:
            try:
                outcome[0] = function()
            except (UserError, TrainingError, OSError) as error:
                outcome[1] = error
        if self.size > 1:
            dist.broadcast_object_list(outcome)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]


def choose_device(wanted: str, launch: Launch | None = None) -> torch.device:
    """With no `launch`, an unnumbered GPU is the calling program's current one."""
    gpus = 0 if wanted == "cpu" else torch.cuda.device_count()
    allowed = ["auto", "cpu", *(["cuda"] if gpus else []), *(f"cuda:{index}" for index in range(gpus))]
    if wanted not in allowed:
        raise UserError(f"the device {wanted} was asked for; torch sees {gpus} GPU(s); allowed: {', '.join(allowed)}")
    if gpus == 0 or launch is None or wanted.startswith("cuda:"):
        return torch.device(wanted.replace("auto", "cuda") if gpus else "cpu")
    if gpus == 1 and (launch.launcher != "torchrun" or launch.local_size == 1):
        # --gpus-per-task=1 shows each task its own GPU as number 0. `join` checks that they differ.
        return torch.device("cuda", 0)
    if max(launch.local_size, launch.local_rank + 1) > gpus:
        raise _too_many_ranks(max(launch.local_size, launch.local_rank + 1), gpus)
    return torch.device("cuda", launch.local_rank)


def _too_many_ranks(ranks: int, gpus: int) -> UserError:
    return UserError(f"{ranks} ranks would share {gpus} GPU(s); start one rank per GPU, or set trainer.device=cpu")


@contextlib.contextmanager
def join(launch: Launch, device: str = "auto", timeout: float = 600, needs_group: bool = False) -> Iterator[World]:
    """Bind this process to its device and meet the other ranks. One rank makes a group only if it `needs_group`."""
    chosen = choose_device(device, launch)
    with contextlib.ExitStack() as restore:
        if chosen.type == "cuda":
            if torch.cuda.is_initialized():
                restore.callback(torch.cuda.set_device, torch.cuda.current_device())
            # Before the group exists: otherwise every rank opens its communicator on GPU 0.
            torch.cuda.set_device(chosen)
        elif launch.local_size > 1 and "OMP_NUM_THREADS" not in os.environ:
            restore.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(max(1, min(torch.get_num_threads(), (os.cpu_count() or 1) // launch.local_size)))
        if launch.size == 1 and not needs_group:
            yield World(device=chosen)
        else:
            yield from _in_group(launch, chosen, timeout)


def _in_group(launch: Launch, chosen: torch.device, timeout: float) -> Iterator[World]:
    if launch.host == LOOPBACK and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # the host's own name may not resolve
    store = _meet(launch, timeout) if launch.size > 1 else dist.HashStore()
    ranks_on_first_node = _check_places(store, launch, chosen)
    dist.init_process_group(
        "nccl" if chosen.type == "cuda" else "gloo",
        store=dist.PrefixStore("group", store),
        rank=launch.rank,
        world_size=launch.size,
        timeout=timedelta(seconds=timeout),
        device_id=chosen if chosen.type == "cuda" else None,
    )
    world = World(launch.rank, launch.size, ranks_on_first_node, chosen)
    with _watched(store, world) if launch.size > 1 else contextlib.nullcontext():
        try:
            yield world
        finally:
            if launch.size == 1:
                dist.destroy_process_group()


@contextlib.contextmanager
def _watched(store: dist.Store, world: World) -> Iterator[None]:
    watchdog = Watchdog(store, world.rank, world.size)
    try:
        yield
        world.sum(torch.zeros(1))
    except Exception as error:
        first = watchdog.report(f"{type(error).__name__}: {error}")
        if first is not None and not isinstance(error, UserError | TrainingError):
            raise TrainingError(f"rank {world.rank} stops; first cause: {first}") from error
        raise
    watchdog.stop()
    world.sum(torch.zeros(1))  # rank 0 holds the store: it leaves only when no watchdog reads it
    dist.destroy_process_group()
    # FSDP keeps gloo's threads alive. One that frees its last tensor while Python shuts down aborts the process.
    time.sleep(0.25)


def _meet(launch: Launch, timeout: float) -> dist.Store:
    place = f"{launch.host}:{launch.port}"
    whom = f"the other {launch.size - 1} rank(s) to connect to" if launch.rank == 0 else "rank 0 at"
    print(
        f"rank {launch.rank} of {launch.size} ({launch.launcher}) waits for {whom} {place}", file=sys.stderr, flush=True
    )
    hosts = launch.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        server = dist.TCPStore(
            launch.host, launch.port, None, hosts, timedelta(seconds=timeout), wait_for_workers=False
        )
        store = dist.PrefixStore(f"mlip/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_meetings)}", server)
        store.set(f"here/{launch.rank}", "")
        store.wait([f"here/{rank}" for rank in range(launch.size)])
    except RuntimeError as error:
        raise TrainingError(
            f"rank {launch.rank} gave up waiting for {whom} {place} ({str(error).splitlines()[0]}). Check that all "
            f"{launch.size} ranks started and can reach that address. MASTER_ADDR and MASTER_PORT change it, "
            f"and parallel.timeout the {timeout:g} s wait"
        ) from error
    return store


def _check_places(store: dist.Store, launch: Launch, device: torch.device) -> int:
    """Refuse ranks that share a GPU. Returns the number of ranks on rank 0's node."""
    gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "cpu"
    store.set(f"place/{launch.rank}", f"{socket.gethostname()} {gpu}")
    places = [place.decode().split() for place in store.multi_get([f"place/{rank}" for rank in range(launch.size)])]
    if device.type == "cuda" and (distinct := len({gpu for _, gpu in places})) < launch.size:
        raise _too_many_ranks(launch.size, distinct)
    return sum(host == places[0][0] for host, _ in places)
