"""Requests to stop: SIGTERM, SIGUSR1 and Ctrl-C."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGINT") if hasattr(signal, name)]


class Stopped(BaseException):
    """The run stopped on request and repeating the command carries it on: exit 75."""


@contextlib.contextmanager
def _handled(numbers: Sequence[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


def stop_at_once() -> contextlib.AbstractContextManager[None]:
    """For start-up, when there is nothing to save."""

    def stop(number: int, frame: Any) -> None:
        raise Stopped("stopped before training began")

    return _handled(_SIGNALS, stop)


@contextlib.contextmanager
def stop_requests(is_command: bool) -> Iterator[threading.Event]:
    """Only sets a flag: a checkpoint needs all ranks, so they agree on it between steps.

    In someone else's program it takes Ctrl-C alone, and only if that has no handler of the program's.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    may_take_ctrl_c = is_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    numbers = _SIGNALS if is_command else [signal.SIGINT] if may_take_ctrl_c else []
    requested = threading.Event()

    def request(number: int, frame: Any) -> None:
        if number == signal.SIGINT and requested.is_set():
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        requested.set()

    with _handled(numbers, request):
        yield requested
