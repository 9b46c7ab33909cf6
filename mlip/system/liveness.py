"""Tell a slow process from a stalled one, through a file. Each side reads only its own clock."""

import contextlib
import math
import os
import socket
import time
from pathlib import Path

POLL_SECONDS = 0.2


def this_process() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


class Pulse:
    """A pulse is a file that names this process, and changes for as long as `beat` is called."""

    def __init__(self, path: Path) -> None:
        self.path, self.last_beat = path, -math.inf

    def beat(self) -> None:
        if (now := time.monotonic()) - self.last_beat >= POLL_SECONDS:
            self.last_beat = now
            # Written over and not cut first, so that a process that freezes here is still named.
            with contextlib.suppress(OSError), open(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o666), "w") as file:
                file.write(f"{this_process()}\n{now}\n")


def read_note(path: Path) -> str:
    """Return the text of a small file that another process may be writing or removing, or "" if it is unreadable."""
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def process_in(pulse: str) -> str:
    return pulse.partition("\n")[0] or "a process"


class Silence:
    """This measures how long a sign of progress, which is looked at every POLL_SECONDS, has stayed the same."""

    def __init__(self) -> None:
        self.sign: object = None
        self.seconds, self.last_look = 0.0, time.monotonic()

    def observe(self, sign: object) -> float:
        now = time.monotonic()
        # A long gap means that the observer was suspended too, as a scheduler does to a whole job.
        gap = min(now - self.last_look, 5 * POLL_SECONDS)
        self.seconds = self.seconds + gap if sign == self.sign else 0.0
        self.sign, self.last_look = sign, now
        return self.seconds
