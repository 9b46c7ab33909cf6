"""One process at a time, also on file systems whose locks are missing or reach no further than one node.

A holder takes `flock` where there is one, which ends with its process. But Lustre with `localflock` grants it on every
node at once, and nothing tells a process so. A holder therefore also makes a claim: a file that names it, and that it
keeps changing. A claim whose process is gone, or that has stopped changing, is taken over. Its holder may only have
been suspended, so whoever holds a lock for long must confirm that it still does before it does anything final.
"""

import contextlib
import errno
import fcntl
import itertools
import json
import logging
import os
import socket
import threading
import time
import uuid
from pathlib import Path

from mlip.system.liveness import POLL_SECONDS, Silence, process_in, read_note, this_process

log = logging.getLogger(__name__)

CLAIM_SUFFIX = "-holder"  # after the name of the lock's file
BEAT_SECONDS = 1.0
SILENT_SECONDS = 20.0  # after which a claim is taken over
SETTLING_SECONDS = 0.3  # for all who found a claim abandoned at the same moment to have replaced it


class Busy(Exception):
    """Another process holds the lock."""


class Lost(Exception):
    """Another process has taken the lock over."""


def try_flock(descriptor: int) -> bool:
    """False if it is held. Raises an OSError where the file system has no such locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


class Lock:
    """`with Lock(path).acquire(timeout): ...`, or `attempt` in a loop of the caller's own."""

    def __init__(self, path: Path) -> None:
        self.path, self.claim = path, path.with_name(path.name + CLAIM_SUFFIX)
        self._name = f"{this_process()}\n{json.dumps([_pid_space(), os.getpid(), uuid.uuid4().hex])}\n"
        self._silence, self._held = Silence(), contextlib.ExitStack()
        self._has_claim = False
        self._is_in_doubt = False  # whether the claim that kept the last attempt out has a live holder

    def __enter__(self) -> "Lock":
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def acquire(self, timeout: float) -> "Lock":
        """Raises Busy after `timeout` seconds, or as much later as it takes to tell that the holder lives."""
        deadline = time.monotonic() + timeout
        for polls in itertools.count():
            if self.attempt():
                break
            if not self._is_in_doubt and time.monotonic() >= deadline:
                raise Busy
            if self._is_in_doubt and polls == round(5 / POLL_SECONDS):
                holder = process_in(read_note(self.claim))
                log.info("Waiting up to %.0f s to see whether %s still holds %s", SILENT_SECONDS, holder, self.path)
            time.sleep(POLL_SECONDS)
        return self

    def attempt(self) -> bool:
        """Take the lock if it is free. It takes attempts every POLL_SECONDS to see that a claim has fallen silent."""
        self._is_in_doubt = False
        with contextlib.ExitStack() as held:
            descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            held.callback(os.close, descriptor)
            if not self._flock(descriptor, held):
                return False
            held.callback(self._withdraw)
            if not (self._make_claim() or self._take_over()):
                return False
            self._keep_beating(held)
            self._held = held.pop_all()
        return True

    @property
    def is_lost(self) -> bool:
        return self._has_claim and not self._is_mine()

    def confirm(self) -> None:
        if self.is_lost:
            raise Lost

    def _flock(self, descriptor: int, held: contextlib.ExitStack) -> bool:
        try:
            if not try_flock(descriptor):
                return False
        except OSError:  # the file system has none, so the claim must do
            return True
        held.callback(_unlock, descriptor)
        try:  # whoever held it last may have removed the file
            return os.path.samestat(os.fstat(descriptor), self.path.stat())
        except FileNotFoundError:
            return False

    def _make_claim(self) -> bool:
        try:
            with self.claim.open("x") as file:
                file.write(self._name)
        except FileExistsError:
            return False
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            # `mlip cache --prune` is what makes room, so it must do without.
            self.claim.unlink(missing_ok=True)
            return True
        self._has_claim = True
        return True

    def _take_over(self) -> bool:
        claim, is_first_look = read_note(self.claim), self._silence.sign is None
        silent = self._silence.observe(claim)
        if silent < SILENT_SECONDS and not _is_dead(claim):
            self._is_in_doubt = is_first_look or silent > 0
            return False
        self.claim.unlink(missing_ok=True)
        self._silence = Silence()
        if not self._make_claim():
            return False
        time.sleep(SETTLING_SECONDS)
        return not self.is_lost

    def _keep_beating(self, held: contextlib.ExitStack) -> None:
        released = threading.Event()

        def beat() -> None:
            while not released.wait(BEAT_SECONDS):
                # Opened anew each time, since NFS shows other nodes a change only once the file is closed.
                with contextlib.suppress(OSError), self.claim.open("r+b") as file:
                    if file.read(len(name := self._name.encode())) == name:
                        file.write(uuid.uuid4().hex.encode())

        held.callback(released.set)
        threading.Thread(target=beat, daemon=True).start()

    def _is_mine(self) -> bool:
        return read_note(self.claim).startswith(self._name)

    def _withdraw(self) -> None:
        self._has_claim = False
        if self._is_mine():
            with contextlib.suppress(OSError):
                self.claim.unlink()


def _unlock(descriptor: int) -> None:
    """Closing is not enough: a process that was forked meanwhile shares the lock."""
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)


def _pid_space() -> str:
    """Where a process id means the same as here. Containers may share a host's name, and two hosts may too."""
    try:
        kernel = Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        kernel = ""
    return f"{socket.gethostname()} {kernel}"


def _is_dead(claim: str) -> bool:
    """Whether its process is known to be gone, which only the same machine can tell."""
    try:
        space, pid, _ = json.loads(claim.splitlines()[1])
        if space == _pid_space():
            os.kill(pid, 0)
    except ProcessLookupError:
        return True
    except (IndexError, ValueError, TypeError, OSError):  # half written, or another user's process
        pass
    return False
