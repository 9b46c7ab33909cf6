"""Run a thread on each rank that sends a heartbeat, listens for its neighbour's, and learns how the job ends.

A rank that waits in a collective hears nothing, not even a signal. So if the main thread does not leave by itself once
there is a verdict, this thread ends the process.
"""

import contextlib
import json
import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import astuple, dataclass
from typing import TypeVar

import torch.distributed as dist

from mlip.core.errors import EXPLAINED
from mlip.parallel.rendezvous import Rendezvous
from mlip.system.liveness import AwakeClock
from mlip.system.signals import StopRequest

log = logging.getLogger(__name__)

T = TypeVar("T")

# All these times are in seconds.
BEAT = 0.5
LEAST_SILENCE, MOST_SILENCE = 10, 40  # a rank that has joined may be silent for the job's timeout, within these bounds
SUSPICION = 4  # the silence that is allowed once a collective has failed
LATECOMERS = 15  # a rank that leaves early waits this long for the others to come and hear of it
GRACE = 3  # the time that the main thread gets to leave by itself


@dataclass(frozen=True)
class Verdict:
    """A verdict says how the job ends. The first that any rank writes to the store stands."""

    status: int  # every rank's exit status
    cause: str = ""
    rank: int | None = None  # the rank whose own error it is; None where a rank is silent or late

    @classmethod
    def stopped(cls, rank: int) -> "Verdict":
        return cls(75, f"rank {rank} was asked to stop", rank)

    def as_error(self, rank: int) -> BaseException:
        kind = next(kind for kind, status in EXPLAINED.items() if status == self.status)
        return kind(f"rank {rank} stops; first cause: {self.cause}")


class Heartbeat(threading.Thread):
    verdict: Verdict  # exists once `decided` is set

    def __init__(self, rendezvous: Rendezvous, timeout: float, stop: StopRequest) -> None:
        super().__init__(daemon=True)
        self.rendezvous, self.launch, self.timeout, self.stop = rendezvous, rendezvous.launch, timeout, stop
        self.decided = threading.Event()
        self.leaving = threading.Event()  # set by the main thread, which will then give the message itself
        self.is_suspicious = False  # some rank has waited in vain
        self._proposal: Verdict | None = None
        self._wake, self._clock = threading.Event(), AwakeClock()
        self._is_connected = False
        self._calm_until = 0.0  # when this rank last had neither a proposal nor a request to stop

    def propose(self, verdict: Verdict) -> None:
        self._proposal = self._proposal or verdict
        self._wake.set()

    def lost(self, cause: str) -> Verdict:
        """Return the verdict where no rank has an error of its own. A job that was asked to stop can be requeued."""
        return Verdict(75 if self.stop.is_set() else 1, f"{cause} (parallel.timeout is {self.timeout:g} s)")

    def run(self) -> None:
        try:
            self.verdict = self._await_verdict()
        except TimeoutError:
            self.verdict = self._proposal or self._silent(0, self._is_connected)
        except Exception as error:
            self.verdict = self._proposal or self._unreachable(str(error).partition("\n")[0])
        else:
            with contextlib.suppress(Exception):
                self._let_all_hear()
        self.decided.set()
        if self.verdict.status and not self.leaving.wait(GRACE):
            threading.Timer(GRACE, os._exit, [self.verdict.status]).start()  # the log may be on a disk that hangs
            log.error("%s", self.verdict.as_error(self.launch.rank))
            os._exit(self.verdict.status)

    def _await_verdict(self) -> Verdict:
        neighbor = (self.launch.rank + 1) % self.launch.size
        beats, last_heard, obeyed_until = 0, 0.0, 0.0
        while True:
            self._wake.clear()
            verdict, found = self._answer(lambda store: self._beat(store, neighbor))
            if verdict:
                return Verdict(*json.loads(verdict))
            now, self._is_connected = self._clock.now(), True
            if found != beats:
                beats, last_heard = found, now
            if not (self.stop.is_at_once and self.stop.is_set()):
                obeyed_until = now
            if self._is_too_long(last_heard, has_joined=beats > 0):
                self.propose(self._silent(neighbor, has_joined=beats > 0))
            elif now - obeyed_until > GRACE:  # the main thread is in no place to raise Stopped
                self.propose(Verdict.stopped(self.launch.rank))
            self._wake.wait(BEAT)

    def _beat(self, store: dist.Store, neighbor: int) -> tuple[bytes, int]:
        """Exchange news with the store. Return the verdict, if there is one, and the neighbour's count of beats."""
        store.add(f"beats/{self.launch.rank}", 1)
        if store.add("stop", self.stop.is_set()):
            self.stop.set()
        if store.add("suspicion", self.is_suspicious):
            self.is_suspicious = True
        proposal = json.dumps(astuple(self._proposal)) if self._proposal else ""
        return store.compare_set("verdict", "", proposal), store.add(f"beats/{neighbor}", 0)

    def _let_all_hear(self) -> None:
        """Keep rank 0, which hosts the store, alive until all have read the verdict or cannot be expected to."""
        heard = self._answer(lambda store: store.add("heard", 1))
        misses_a_rank = self.verdict.status != 0 and self.verdict.rank is None
        deadline = self._clock.now() + (4 * BEAT if misses_a_rank else LATECOMERS)
        while self.launch.rank == 0 and heard < self.launch.size and self._clock.now() < deadline:
            time.sleep(0.02)
            heard = self._answer(lambda store: store.add("heard", 0))

    def _answer(self, function: Callable[[dist.Store], T]) -> T:
        future, start = self.rendezvous.ask(function), self._clock.now()
        while not wait([future], BEAT).done:
            if self._is_too_long(start, self._is_connected):
                raise TimeoutError
        return future.result()

    def _is_too_long(self, silent_since: float, has_joined: bool) -> bool:
        now = self._clock.now()
        if is_calm := not (self._proposal or self.stop.is_set()):
            self._calm_until = now
        if not has_joined:
            return now - silent_since > self.timeout or now - self._calm_until > LATECOMERS
        if self.is_suspicious:
            return now - silent_since > SUSPICION
        return now - silent_since > (min(max(self.timeout, LEAST_SILENCE), MOST_SILENCE) if is_calm else LEAST_SILENCE)

    def _silent(self, rank: int, has_joined: bool) -> Verdict:
        if has_joined:
            return self.lost(f"rank {rank} stopped answering: it is frozen, killed or cut off")
        return self.lost(
            f"gave up waiting for rank {rank}. Check that all {self.launch.size} ranks started and can reach "
            f"{self.launch.host}:{self.launch.port}, which MASTER_ADDR and MASTER_PORT change"
        )

    def _unreachable(self, reason: str) -> Verdict:
        if self._is_connected:
            return self.lost(f"rank 0 is gone, and the ranks' store with it: {reason}")
        place = f"{self.launch.host}:{self.launch.port}"
        return self.lost(f"the ranks cannot meet at {place}, which MASTER_ADDR and MASTER_PORT change: {reason}")
