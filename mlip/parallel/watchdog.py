"""End all ranks together, and say why: all are done, or one has failed, fallen silent or been asked to stop.

This is the main thread's side. None of its waits outlasts the verdict that `Heartbeat` reaches.
"""

import contextlib
import re
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from typing import TypeVar

import torch.distributed as dist

from mlip.core.errors import Stopped, exit_status, is_explained
from mlip.parallel.heartbeat import BEAT, SUSPICION, Heartbeat, Verdict
from mlip.parallel.rendezvous import Rendezvous
from mlip.system.launcher import Launch
from mlip.system.liveness import AwakeClock
from mlip.system.memory import is_out_of_memory
from mlip.system.signals import stop_request

T = TypeVar("T")


class _Unanswered(Exception):
    """This rank waited in vain. The message names the roll call, or the store."""


@contextlib.contextmanager
def watched(launch: Launch, timeout: float = 600) -> Iterator["Watchdog | None"]:
    """Meet the other ranks, if there are any, in the background. All leave the block with the same exit status."""
    if launch.size == 1:
        yield None
        return
    watchdog = Watchdog(launch, timeout)
    try:
        yield watchdog
        watchdog.roll_call("done")
    except BaseException as error:
        verdict = watchdog.leave(error)
        if not verdict.status and isinstance(error, Exception):  # all were done, and rank 0 left during the roll call
            return
        says_as_much = (verdict.rank == launch.rank or is_explained(error)) and exit_status(error) == verdict.status
        if says_as_much or isinstance(error, KeyboardInterrupt):
            raise
        raise verdict.as_error(launch.rank) from error
    if (verdict := watchdog.leave(None)).status:
        raise verdict.as_error(launch.rank)


class Watchdog:
    def __init__(self, launch: Launch, timeout: float) -> None:
        self.launch, self.timeout, stop = launch, timeout, stop_request()
        whom = f"the other {launch.size - 1} rank(s) to connect to" if launch.rank == 0 else "rank 0 at"
        with contextlib.suppress(OSError):
            place = f"{whom} {launch.host}:{launch.port}"
            print(f"rank {launch.rank} of {launch.size} ({launch.launcher}) waits for {place}", file=sys.stderr)
        stop.is_shared = True
        self.rendezvous = Rendezvous(launch, timeout)
        self.heartbeat = Heartbeat(self.rendezvous, timeout, stop)
        self.heartbeat.start()

    def ask(self, function: Callable[[dist.Store], T]) -> T:
        """Call `function` with the store, and wait for its result until there is a verdict."""
        future = self.rendezvous.ask(function)
        while not wait([future], BEAT / 5).done:
            if self.heartbeat.decided.is_set():
                raise _Unanswered("store")
        return future.result()

    def roll_call(self, name: str, answer: str = "") -> None:
        """Wait until all ranks have come this far. Rank r's answer is then under the key `name/r`."""
        self.ask(lambda store: store.set(f"{name}/{self.launch.rank}", answer))
        count, clock = self.ask(lambda store: store.add(name, 1)), AwakeClock()
        while count < self.launch.size:
            if clock.now() > self.timeout or self.heartbeat.decided.is_set():
                raise _Unanswered(name)
            time.sleep(min(BEAT, 0.01 + clock.now() / 10))
            count = self.ask(lambda store: store.add(name, 0))

    def leave(self, error: BaseException | None) -> Verdict:
        """Propose how this rank's part ended, and return how the job did."""
        self.heartbeat.leaving.set()
        self.heartbeat.propose(Verdict(0) if error is None else self._outcome(error))
        self.heartbeat.join()
        self.rendezvous.close()
        return self.heartbeat.verdict

    def _outcome(self, error: BaseException) -> Verdict:
        rank = self.launch.rank
        if isinstance(error, Stopped | KeyboardInterrupt):
            return Verdict.stopped(rank)
        if is_explained(error):
            return Verdict(exit_status(error), f"rank {rank}: {error}", rank)
        is_of_collective = isinstance(error, _Unanswered | dist.DistError) or re.search("gloo|NCCL", str(error))
        if not is_of_collective or is_out_of_memory(error):
            return Verdict(1, f"rank {rank}: {type(error).__name__}: {error}", rank)
        if late := self._absent(str(error) if isinstance(error, _Unanswered) else "waiting"):
            return self.heartbeat.lost(f"rank {late} is alive, but kept the others waiting for too long")
        return self.heartbeat.lost(f"all ranks are alive, but did not hear from each other: {error}")

    def _absent(self, roll: str) -> str:
        """List the ranks that missed a wait that this one gave up. A silent rank leads to a verdict first."""
        self.heartbeat.is_suspicious = True
        self.rendezvous.ask(lambda store: store.set(f"{roll}/{self.launch.rank}", ""))
        if not self.heartbeat.decided.wait(SUSPICION + 4 * BEAT):
            with contextlib.suppress(_Unanswered, RuntimeError):
                ranks = self.ask(lambda store: [r for r in range(self.launch.size) if not store.check([f"{roll}/{r}"])])
                return ", ".join(map(str, ranks[:20]))
        return ""
