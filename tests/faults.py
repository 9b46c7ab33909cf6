"""Real processes that meet a planted fault. They are forked from one that has imported torch, which saves seconds."""

import contextlib
import multiprocessing
import os
import pkgutil
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from tests.ranks import free_port

# Where a fault strikes: after which call of which function.
PHASES = {
    "first moment": ("mlip.cli.train:compose_jobs", 1),
    "opening the port": ("torch.distributed:TCPStore", 1),
    "reading data": ("mlip.data.dataset:find_sources", 1),
    "building the cache": ("mlip.data.cache.store:StoreWriter.add", 1),
    "forming the group": ("torch.distributed:init_process_group", 1),
    "building": ("mlip.training.trainer:Trainer.__init__", 1),
    "step": ("mlip.training.passes:Passes.run", 3),
    "validation": ("mlip.training.trainer:frame_sums", 1),
    "checkpoint": ("mlip.parallel.storage:save", 2),
    "evaluation": ("mlip.scoring.scores:as_xyz", 1),
    "report": ("mlip.evaluation.evaluate:render_report", 1),
}

_context = multiprocessing.get_context("forkserver")
_SLOW_TO_IMPORT = "mlip.api mlip.workflows.train.run mlip.parallel.fsdp torch._dynamo ase.io matplotlib.figure vesin"
_context.set_forkserver_preload(_SLOW_TO_IMPORT.split())


@dataclass(frozen=True)
class Fault:
    """The rank sends itself the signal, or with none hangs in its main thread."""

    phase: str
    signal: int | None = signal.SIGSTOP
    rank: int = 0

    def plant(self, struck):
        name, count = PHASES[self.phase]
        module, _, path = name.partition(":")
        *owners, attribute = path.split(".")
        owner, calls = pkgutil.resolve_name(f"{module}:{'.'.join(owners)}"), []
        original = getattr(owner, attribute)

        def faulty(*arguments, **options):
            result = original(*arguments, **options)
            calls.append(None)
            if len(calls) == count:
                struck.touch()
                os.kill(os.getpid(), self.signal) if self.signal else time.sleep(600)
            return result

        setattr(owner, attribute, faulty)


@dataclass
class Job:
    processes: list
    logs: Path

    def log(self, rank=0):
        return (self.logs / str(rank)).read_text()

    def status(self, rank=0, timeout=120):
        """None if the rank is still running."""
        self.processes[rank].join(timeout)
        return self.processes[rank].exitcode

    def statuses(self, timeout=120):
        return [self.status(rank, timeout) for rank in range(len(self.processes))]

    def signal(self, number, rank=0):
        os.kill(self.processes[rank].pid, number)

    def has_struck(self):
        return (self.logs / "struck").exists()

    def seconds_to_last_words(self, rank):
        """From the fault. By the files' times, since a test may look at many jobs in turn."""
        return (self.logs / str(rank)).stat().st_mtime - (self.logs / "struck").stat().st_mtime


@contextlib.contextmanager
def launched(*commands, logs, fault=None, prepare=None):
    """A rank for each command, which is the words after `mlip`. `prepare(rank)` runs first in each."""
    logs.mkdir(parents=True, exist_ok=True)
    size, processes = len(commands), []
    shared = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    try:
        for rank, words in enumerate(commands):
            (logs / str(rank)).write_text("")
            place = {name: str(value) for name, value in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}
            arguments = [str(word) for word in words], os.environ | place, logs, fault, prepare
            processes.append(_context.Process(target=_be_rank, args=arguments))
            processes[-1].start()
        yield Job(processes, logs)
    finally:
        for process in processes:
            process.kill()
            process.join()


def finished(*commands, logs, **options):
    with launched(*commands, logs=logs, **options) as job:
        assert None not in job.statuses(), job.log()
    return job


def _be_rank(words, environment, logs, fault, prepare):
    from mlip.cli.main import main

    os.environ.update(environment)
    rank = int(environment["RANK"])
    log = os.open(logs / str(rank), os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    if prepare:
        prepare(rank)
    if fault and fault.rank == rank:
        fault.plant(logs / "struck")
    sys.exit(main(words))
