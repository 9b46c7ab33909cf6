"""Join the ranks of a job, and offer the few collectives that the rest of the package uses."""

import contextlib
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

from mlip.core.errors import StoppedTogether, TrainingError, UserError
from mlip.parallel.watchdog import Watchdog, watched
from mlip.system.devices import choose_device, too_many_ranks
from mlip.system.launcher import LOOPBACK, Launch

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """A world is the ranks of a job. The default is one process on the CPU, whose collectives do nothing."""

    rank: int = 0
    size: int = 1
    ranks_on_node: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    timeout: timedelta | None = None  # the limit on a collective, which a further group does not inherit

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
        """Return every rank's `value`, on every rank."""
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


@contextlib.contextmanager
def join(
    launch: Launch,
    device: str = "auto",
    timeout: float = 600,
    needs_group: bool = False,
    watchdog: Watchdog | None = None,
) -> Iterator[World]:
    """Bind this process to its device and form the group. One rank makes a group only if it `needs_group`.

    A caller with work to do first, such as reading data, does it under a `watchdog` and passes that on.
    """
    chosen = choose_device(device, launch)
    with contextlib.ExitStack() as restore:
        watchdog = watchdog or restore.enter_context(watched(launch, timeout))
        if chosen.type == "cuda":
            if torch.cuda.is_initialized():
                # Unlike `set_device`, this goes back to GPU 0 without opening a context there for every rank.
                restore.enter_context(torch.cuda.device(chosen))
            # Bind the device before the group exists, or every rank opens its communicator on GPU 0.
            torch.cuda.set_device(chosen)
        elif launch.local_size > 1 and "OMP_NUM_THREADS" not in os.environ:
            restore.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(max(1, min(torch.get_num_threads(), (os.cpu_count() or 1) // launch.local_size)))
        if launch.size == 1 and not needs_group:
            yield World(device=chosen)
        else:
            yield from _in_group(launch, chosen, timeout, watchdog)


def _in_group(launch: Launch, chosen: torch.device, timeout: float, watchdog: Watchdog | None) -> Iterator[World]:
    if launch.host == LOOPBACK and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # the host's own name may not resolve
    ranks_on_first_node = _check_places(watchdog, chosen) if watchdog else 1
    store = watchdog.ask(lambda _: watchdog.rendezvous.connect()) if watchdog else dist.HashStore()
    is_cuda = chosen.type == "cuda"
    # At its timeout NCCL aborts the process, so the watchdog must have had time to name a silent rank.
    limit = timedelta(seconds=timeout + (20 if is_cuda else 0))
    dist.init_process_group(
        "nccl" if is_cuda else "gloo",
        store=dist.PrefixStore("group", store),
        rank=launch.rank,
        world_size=launch.size,
        timeout=limit,
        device_id=chosen if is_cuda else None,
    )
    try:
        yield World(launch.rank, launch.size, ranks_on_first_node, chosen, limit)
    except BaseException as error:
        if not watchdog or isinstance(error, StoppedTogether):  # else the others may be inside a collective
            _leave_group(watchdog)
        raise
    _leave_group(watchdog)


def _leave_group(watchdog: Watchdog | None) -> None:
    if watchdog:
        watchdog.roll_call("parting")
    dist.destroy_process_group()
    if watchdog:
        # FSDP keeps gloo's threads alive. One that frees its last tensor while Python shuts down aborts the process.
        time.sleep(0.25)


def _check_places(watchdog: Watchdog, device: torch.device) -> int:
    """Wait for all ranks, and refuse those that share a GPU. Return the number of ranks on rank 0's node."""
    size = watchdog.launch.size
    gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "cpu"
    watchdog.roll_call("place", f"{socket.gethostname()} {gpu}")
    answers = watchdog.ask(lambda store: store.multi_get([f"place/{rank}" for rank in range(size)]))
    hosts, gpus = zip(*(answer.decode().split() for answer in answers), strict=True)
    if "cpu" in gpus and len(set(gpus)) > 1:
        rank = gpus.index("cpu")
        raise UserError(f"rank {rank} on {hosts[rank]} has no GPU, and others have; mend it, or set trainer.device=cpu")
    if device.type == "cuda" and len(set(gpus)) < size:
        raise too_many_ranks(size, len(set(gpus)))
    return hosts.count(hosts[0])
