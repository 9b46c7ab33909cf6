"""Call the TCPStore at which the ranks meet from a thread, so that a frozen peer cannot block the caller."""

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


class Rendezvous:
    def __init__(self, launch: Launch, timeout: float) -> None:
        self.launch = launch
        self.timeout = timedelta(seconds=timeout + 60)  # the watchdog gives up sooner, and in plainer words
        self.prefix = f"mlip/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_meetings)}"
        self._calls = queue.SimpleQueue[tuple[Callable[[dist.Store], Any], Future[Any]] | None]()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def ask(self, function: Callable[[dist.Store], T]) -> Future[T]:
        """Have the thread call `function` with the store. The function must not wait for a key."""
        future = Future[T]()
        self._calls.put((function, future))
        return future

    def close(self) -> None:
        """Stop the thread and wait a little, since one that is inside torch as Python exits can abort the process."""
        self._calls.put(None)
        self._thread.join(1)

    def connect(self) -> dist.Store:
        """Return a new connection. Each serves one call at a time, so whoever waits for keys needs their own."""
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
    """Start the store's server, and keep it for good: a rank may come to the next meeting before this one has left."""
    return dist.TCPStore(host, port, None, True, wait_for_workers=False, multi_tenant=True)
