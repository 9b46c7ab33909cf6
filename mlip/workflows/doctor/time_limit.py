"""Limit the time of work that has no place at which to look at a clock."""

import contextlib
import signal
from collections.abc import Iterator


class OutOfTime(BaseException):
    """The time is up. This is no Exception, which a reader or a compiler would report as a fault of its own."""


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raise OutOfTime in the block after so many seconds. It works in the main thread only."""

    def interrupt(*_: object) -> None:
        raise OutOfTime

    before = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
