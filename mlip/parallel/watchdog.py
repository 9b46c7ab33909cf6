"""End all ranks together, and say why: one has failed, has fallen silent, or was asked to stop.

A rank that waits in a collective hears nothing, not even a signal. So a thread on each rank keeps a heartbeat on the
board, listens for its neighbour's, and reads the verdict: the first outcome that any rank wrote there. If the main
thread does not then leave by itself, that thread ends the process.
"""

import contextlib
import json
import logging
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from dataclasses import astuple, dataclass
from typing import TypeVar

import torch.distributed as dist

from mlip.errors import EXPLAINED, Stopped, exit_status, is_explained
from mlip.memory import is_out_of_memory
from mlip.parallel.board import Board
from mlip.parallel.launcher import Launch
from mlip.signals import StopRequest, stop_request

log = logging.getLogger(__name__)

T = TypeVar("T")

# In seconds.
BEAT = 0.5
SILENCE = 10, 40  # a rank that has joined may be silent for the job's timeout, kept within these bounds
SUSPICION = 4  # or for this long, once a collective has failed
LATECOMERS = 15  # a rank that leaves early waits this long for the others to come and hear of it
GRACE = 3  # for the main thread to leave by itself


@dataclass(frozen=True)
class Verdict:
    status: int  # of every rank's exit
    cause: str = ""
    rank: int | None = None  # whose own error it is; None where a rank is silent or late


class _Unanswered(Exception):
    """The board, or the other ranks at a roll call, kept this rank waiting for too long."""


@contextlib.contextmanager
def watched(launch: Launch, timeout: float = 600) -> Iterator["Watchdog | None"]:
    """Meet the other ranks, if there are any, in the background. All leave the block with the same exit status."""
    if launch.size == 1:
        yield None
        return
    watchdog = Watchdog(launch, timeout, stop_request())
    try:
        yield watchdog
        watchdog.roll_call("done")
    except BaseException as error:
        verdict = watchdog.leave(error)
        says_as_much = (verdict.rank == launch.rank or is_explained(error)) and exit_status(error) == verdict.status
        if says_as_much or isinstance(error, KeyboardInterrupt):
            raise
        raise watchdog.as_error(verdict) from error
    if (verdict := watchdog.leave(None)).status:
        raise watchdog.as_error(verdict)


class Watchdog:
    def __init__(self, launch: Launch, timeout: float, stop: StopRequest) -> None:
        self.launch, self.timeout, self.stop = launch, timeout, stop
        whom = f"the other {launch.size - 1} rank(s) to connect to" if launch.rank == 0 else "rank 0 at"
        with contextlib.suppress(OSError):
            place = f"{whom} {launch.host}:{launch.port}"
            print(f"rank {launch.rank} of {launch.size} ({launch.launcher}) waits for {place}", file=sys.stderr)
        stop.is_shared = True
        self.board = Board(launch, timeout)
        self._proposal: Verdict | None = None  # this rank's, which stands unless another came first
        self._verdict: Verdict | None = None
        self._suspicious = self._connected = False
        self._clock, self._leaving_since = _AwakeClock(), 0.0
        self._wake, self._decided, self._leaving = threading.Event(), threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    # In the main thread.

    def ask(self, function: Callable[[dist.Store], T]) -> T:
        """`Board.ask`, until there is a verdict."""
        future = self.board.ask(function)
        while not self._decided.is_set():
            if wait([future], BEAT / 5).done and not future.exception():
                return future.result()
            if future.done():  # the other thread is about to find the same
                self._decided.wait()
        raise _Unanswered("")

    def roll_call(self, name: str, answer: str = "") -> None:
        """Wait until all ranks have come this far. Rank r's answer is then under the key `name/r`."""
        self.ask(lambda store: store.set(f"{name}/{self.launch.rank}", answer))
        count, clock = self.ask(lambda store: store.add(name, 1)), _AwakeClock()
        while count < self.launch.size:
            if clock.now() > self.timeout:
                raise _Unanswered(name)
            time.sleep(min(BEAT, 0.01 + clock.now() / 10))
            count = self.ask(lambda store: store.add(name, 0))

    def leave(self, error: BaseException | None) -> Verdict:
        """Propose how this rank's part ended, and return how the job did."""
        self._leaving.set()
        with contextlib.suppress(_Unanswered):
            self._proposal = self._outcome(error)
        self._wake.set()
        self._thread.join()
        self.board.close()
        assert self._verdict is not None
        return self._verdict

    def as_error(self, verdict: Verdict) -> BaseException:
        kind = next(kind for kind, status in EXPLAINED.items() if status == verdict.status)
        return kind(f"rank {self.launch.rank} stops; first cause: {verdict.cause}")

    def _outcome(self, error: BaseException | None) -> Verdict:
        rank = self.launch.rank
        if error is None:
            return Verdict(0)
        if isinstance(error, Stopped | KeyboardInterrupt):
            return Verdict(75, f"rank {rank} was asked to stop", rank)
        if is_explained(error):
            return Verdict(exit_status(error), f"rank {rank}: {error}", rank)
        is_of_collective = isinstance(error, _Unanswered | dist.DistError) or re.search("gloo|NCCL", str(error))
        if is_of_collective and not is_out_of_memory(error):
            roll = str(error) if isinstance(error, _Unanswered) else "waiting"
            setting = f"parallel.timeout is {self.timeout:g} s"
            if late := self._absent(roll):
                return self._lost(f"rank {late} is alive, but kept the others waiting for too long ({setting})")
            return self._lost(f"all ranks are alive, but did not hear from each other ({setting}): {error}")
        return Verdict(1, f"rank {rank}: {type(error).__name__}: {error}", rank)

    def _absent(self, roll: str) -> str:
        """After a wait in vain: the ranks that did not wait too. A silent rank gives a verdict before this returns."""
        self._suspicious = True
        self.ask(lambda store: store.set(f"{roll}/{self.launch.rank}", ""))
        self._decided.wait(SUSPICION + 4 * BEAT)
        ranks = self.ask(lambda store: [r for r in range(self.launch.size) if not store.check([f"{roll}/{r}"])])
        return ", ".join(map(str, ranks[:20]))

    # In the watching thread.

    def _watch(self) -> None:
        try:
            verdict = self._await_verdict()
        except _Unanswered:
            verdict = self._proposal or self._silent(0, self._connected)
        except Exception as error:  # the store goes down with rank 0
            cause = "rank 0 is gone" if self._connected else f"the store at {self._address} cannot be opened"
            verdict = self._proposal or self._lost(f"{cause} ({str(error).splitlines()[0]}){self._hint()}")
        else:
            self._spread(verdict)
        self._verdict = verdict
        self._decided.set()
        if not self._leaving.wait(GRACE):
            threading.Timer(GRACE, os._exit, [verdict.status]).start()  # the log may be on a disk that hangs
            log.error("%s", self.as_error(verdict))
            os._exit(verdict.status)

    def _await_verdict(self) -> Verdict:
        neighbor = (self.launch.rank + 1) % self.launch.size
        beats, last_heard, last_calm = 0, 0.0, 0.0
        while True:
            self._wake.clear()
            verdict, found = self._answer(lambda store: self._beat(store, neighbor))
            if verdict:
                return Verdict(*json.loads(verdict))
            now, self._connected = self._clock.now(), True
            if found != beats:
                beats, last_heard = found, now
            if not (self.stop.is_at_once and self.stop.is_set()):
                last_calm = now
            if self._is_too_long(last_heard, has_joined=beats > 0):
                self._proposal = self._proposal or self._silent(neighbor, beats > 0)
            elif now - last_calm > GRACE:  # the main thread is in no place to raise Stopped
                self._proposal = self._proposal or self._outcome(Stopped())
            if not self._proposal:
                self._wake.wait(BEAT)

    def _beat(self, store: dist.Store, neighbor: int) -> tuple[bytes, int]:
        """The verdict, if there is one, and the neighbour's count of beats."""
        if store.add(f"beats/{self.launch.rank}", 1) == 1:
            store.add("joined", 1)
        if store.add("stop", self.stop.is_set()):
            self.stop.set()
        if store.add("suspicion", self._suspicious):
            self._suspicious = True
        proposal = json.dumps(astuple(self._proposal)) if self._proposal else ""
        return store.compare_set("verdict", "", proposal), store.add(f"beats/{neighbor}", 0)

    def _spread(self, verdict: Verdict) -> None:
        """The store is rank 0's, so that rank stays until all have read the verdict, or cannot be expected to."""
        size, start = self.launch.size, self._clock.now()
        with contextlib.suppress(Exception):
            heard = self._answer(lambda store: store.add("heard", 1))
            while heard < size and self.launch.rank == 0:
                heard, joined = self._answer(lambda store: (store.add("heard", 0), store.add("joined", 0)))
                is_lost = verdict.status and verdict.rank is None
                if self._clock.now() - start > (4 * BEAT if is_lost else LATECOMERS if joined < size else SILENCE[0]):
                    return
                time.sleep(BEAT / 25)

    def _answer(self, function: Callable[[dist.Store], T]) -> T:
        future, start = self.board.ask(function), self._clock.now()
        while not wait([future], BEAT).done:
            if self._is_too_long(start, self._connected):
                raise _Unanswered
        return future.result()

    def _is_too_long(self, since: float, has_joined: bool) -> bool:
        now = self._clock.now()
        if not (self._proposal or self.stop.is_set()):
            self._leaving_since = now
        if not has_joined:
            return now - since > self.timeout or now - self._leaving_since > LATECOMERS
        if self._suspicious:
            return now - since > SUSPICION
        return now - since > (
            SILENCE[0] if self._leaving_since < now else min(max(self.timeout, SILENCE[0]), SILENCE[1])
        )

    def _silent(self, rank: int, has_joined: bool) -> Verdict:
        setting = f"parallel.timeout is {self.timeout:g} s"
        if has_joined:
            return self._lost(f"rank {rank} stopped answering: it is frozen, killed or cut off ({setting})")
        return self._lost(f"gave up waiting for rank {rank} to meet at {self._address} ({setting}){self._hint()}")

    def _lost(self, cause: str) -> Verdict:
        """A job that was asked to stop can be requeued, though it could not save."""
        return Verdict(75 if self.stop.is_set() else 1, cause)

    def _hint(self) -> str:
        check = f". Check that all {self.launch.size} ranks started and can reach that address"
        return "" if self._connected and self.launch.rank else f"{check}, which MASTER_ADDR and MASTER_PORT change"

    @property
    def _address(self) -> str:
        return f"{self.launch.host}:{self.launch.port}"


class _AwakeClock:
    """Seconds since it was made, less any long gap between two readings, so that a suspended job wakes up unharmed."""

    def __init__(self) -> None:
        self.seconds, self.last = 0.0, time.monotonic()

    def now(self) -> float:
        now = time.monotonic()
        self.seconds, self.last = self.seconds + min(now - self.last, 3 * BEAT), now
        return self.seconds
