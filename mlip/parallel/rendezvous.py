"""The store at which the ranks meet, behind a thread: a call to one that is frozen or cut off never returns."""

import functools
import itertools
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from mlip.system.launcher import Launch

T = TypeVar("T")

_meetings = itertools.count()  # the store outlives a meeting, and a script may train more than once


class Board:
    def __init__(self, launch: Launch, timeout: float) -> None:
        self.launch = launch
        self.timeout = timedelta(seconds=timeout + 60)  # the watchdog gives up sooner, and in plainer words
        self.prefix = f"mlip/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_meetings)}"
        self._calls = queue.SimpleQueue[tuple[Callable[[dist.Store], Any], Future[Any]] | None]()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def ask(self, function: Callable[[dist.Store], T]) -> Future[T]:
        """Call `function` with the store. It must not wait for a key."""
        future = Future[T]()
        self._calls.put((function, future))
        return future

    def close(self) -> None:
        """Waits a little, since a thread that is inside torch while Python shuts down can abort the process."""
        self._calls.put(None)
        self._thread.join(1)

    def connect(self) -> dist.Store:
        """A new connection. Each serves one call at a time, so whoever waits for keys needs their own."""
        host, port = self.launch.host, self.launch.port
        if self.launch.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            _server(host, port)
        return dist.PrefixStore(self.prefix, dist.TCPStore(host, port, None, False, self.timeout))

    def _serve(self) -> None:
        store = None
        while call := self._calls.get():
            function, future = call
            try:
                store = store or self.connect()
                future.set_result(function(store))
            except Exception as error:
                future.set_exception(error)


@functools.cache
def _server(host: str, port: int) -> dist.Store:
    """Kept for the life of the process: another rank may come to the next meeting before this one has left the last."""
    return dist.TCPStore(host, port, None, True, wait_for_workers=False, multi_tenant=True)
