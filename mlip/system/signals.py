"""Turn SIGTERM, SIGUSR1, Ctrl-C and a closed terminal into a request to stop, and SIGALRM into a time limit."""

import atexit
import contextlib
import contextvars
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

from mlip.core.errors import Stopped, is_explained

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)


class StopRequest:
    """A signal only sets this flag, except inside `at_once`, where it also raises `Stopped`."""

    def __init__(self, numbers: tuple[int, ...] = ()) -> None:
        self.numbers = numbers  # the signals that are handled
        self.is_at_once = False
        self.is_shared = False  # with other ranks
        self._is_set = self._had_ctrl_c = False
        self._wakeup: int | None = None

    def is_set(self) -> bool:
        """Return whether a stop was requested. Any thread may ask.

        Python runs no handler while the main thread waits in a collective, but it does write the signal to a pipe.
        """
        if self._wakeup is not None:
            with contextlib.suppress(BlockingIOError):
                if set(os.read(self._wakeup, 256)) & set(self.numbers):
                    self._is_set = True
        return self._is_set

    def set(self) -> None:
        """Request a stop, from any thread, as if this process had got a signal."""
        was_set, self._is_set = self._is_set, True
        if not was_set and signal.SIGTERM in self.numbers:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def raise_if_set(self) -> None:
        if self._is_set:
            raise Stopped("stopped by a signal; the same command carries on")

    def at_once(self) -> contextlib.AbstractContextManager[None]:
        """Let a signal raise `Stopped` anywhere in the block, which suits work that has nothing to save."""
        return self._mode(at_once=True)

    def postponed(self) -> contextlib.AbstractContextManager[None]:
        """Undo `at_once` for a block that must not be cut short, or that looks at the flag itself."""
        return self._mode(at_once=False)

    @contextlib.contextmanager
    def _mode(self, at_once: bool) -> Iterator[None]:
        outer, self.is_at_once = self.is_at_once, at_once
        try:
            self._raise_if_due()
            yield
            self._raise_if_due()  # raised inside a finalizer, say, it was swallowed
        except Exception as error:
            if not is_explained(error):
                self._raise_if_due()  # raised inside torch's C code, it comes out as some other error
            raise
        finally:
            self.is_at_once = outer
        self._raise_if_due()

    def _raise_if_due(self) -> None:
        if self.is_at_once and not isinstance(sys.exception(), Stopped):  # one is enough: let it clean up
            self.raise_if_set()

    def _handle(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT and self._had_ctrl_c:
            raise Stopped("stopped at once by a second Ctrl-C")
        self._is_set, self._had_ctrl_c = True, self._had_ctrl_c or number == signal.SIGINT
        self._raise_if_due()


_current = contextvars.ContextVar[StopRequest]("stop_request")


def stop_request() -> StopRequest:
    """Return the request that `handled` made in this thread, or else one that no signal sets."""
    return _current.get(None) or StopRequest()


@contextlib.contextmanager
def handled(is_command: bool) -> Iterator[StopRequest]:
    """Take the signals. In someone else's program that is Ctrl-C alone, if the program has no handler for it."""
    if threading.current_thread() is not threading.main_thread():
        numbers: tuple[int, ...] = ()
    elif is_command:
        is_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
        numbers = tuple(number for number in _SIGNALS if not (number == signal.SIGHUP and is_nohup))
    else:
        numbers = (signal.SIGINT,) if signal.getsignal(signal.SIGINT) is signal.default_int_handler else ()
    request = StopRequest(numbers)
    with contextlib.ExitStack() as restore:
        restore.callback(_current.reset, _current.set(request))
        if is_command and numbers:
            atexit.unregister(_ignore_all)
            restore.callback(atexit.register, _ignore_all)  # last, so that it runs first
            request._wakeup, writing = ends = os.pipe()
            for end in ends:
                os.set_blocking(end, False)
                restore.callback(os.close, end)
            restore.callback(setattr, request, "_wakeup", None)
            restore.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writing, warn_on_full_buffer=False))
        for number in numbers:
            restore.callback(signal.signal, number, signal.signal(number, request._handle))
        yield request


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


def _ignore_all() -> None:
    """Ignore the signals while Python shuts down, or a repeated one would replace the command's exit status."""
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)
