"""A lock keeps processes apart, also on file systems whose locks are missing or reach no further than one node.

A holder takes `flock` where there is one, which ends with its process. But Lustre with `localflock` grants it on every
node at once, and nothing tells a process so. A holder therefore also takes a lease: a file that names it, and whose
time it keeps changing. A lease whose process is gone, or that has stopped changing, is taken over. Its holder may only
have been suspended, so whoever holds a lock for long must write through an `OwnedFolder`.
"""

import contextlib
import errno
import fcntl
import itertools
import logging
import os
import socket
import time
from pathlib import Path
from typing import Self

from filelock import SoftFileLease, Timeout

from mlip.system.liveness import POLL_SECONDS, Silence

log = logging.getLogger(__name__)

CLAIM_SUFFIX = "-holder"  # the lease's file is named like the lock's, with this at the end
BEAT_SECONDS = 1.0
SILENT_SECONDS = 20.0  # after which a lease is taken over
SETTLING_SECONDS = 0.3  # for all who found a lease abandoned at the same moment to have replaced it
# filelock takes a lease over by exchanging two names, which fails on a full disk and on file systems without
# RENAME_EXCHANGE, such as NFS. So its own expiry is out of reach, and `Lock` removes an abandoned lease itself.
_NEVER = 1e9


class Busy(Exception):
    """Another process holds the lock."""


def try_flock(descriptor: int) -> bool:
    """Return whether the lock was free. Raise an OSError where the file system has no such locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


class Lock:
    """Use it as `with Lock(path).acquire(timeout): ...`, or call `attempt` in a loop of your own."""

    def __init__(self, path: Path) -> None:
        self._file, self._silence, self._held = path, Silence(), contextlib.ExitStack()
        self._lease: SoftFileLease | None = None  # while the lock is held
        self._is_in_doubt = False  # whether the lease that kept the last attempt out has a live holder

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._held.close()

    def acquire(self, timeout: float) -> Self:
        """Raise Busy after `timeout` seconds, or as much later as it takes to tell that the holder lives."""
        deadline = time.monotonic() + timeout
        for polls in itertools.count():
            if self.attempt():
                break
            if not self._is_in_doubt and time.monotonic() >= deadline:
                raise Busy
            if self._is_in_doubt and polls == round(5 / POLL_SECONDS):
                log.info("Waiting up to %.0f s to see whether the holder of %s lives", SILENT_SECONDS, self._file)
            time.sleep(POLL_SECONDS)
        return self

    def attempt(self) -> bool:
        """Take the lock if it is free. Only attempts every POLL_SECONDS can see that a lease has fallen silent."""
        self._is_in_doubt = False
        name = f"{self._file}{CLAIM_SUFFIX}"
        lease = SoftFileLease(name, lease_duration=_NEVER, heartbeat_interval=BEAT_SECONDS, thread_local=False)
        with contextlib.ExitStack() as held:
            held.callback(os.close, descriptor := os.open(self._file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666))
            held.callback(_unlock, descriptor, lease)
            if not (self._take_flock(descriptor) and self._take_lease(lease)):
                return False
            held.callback(setattr, self, "_lease", None)
            self._lease, self._held = lease, held.pop_all()
        return True

    @property
    def is_held(self) -> bool:
        """Return whether this process has taken the lock, and nobody has removed its lease or taken it over."""
        return self._lease is not None and _is_ours(self._lease)

    def _take_flock(self, descriptor: int) -> bool:
        try:  # whoever held it last may have removed the file
            return try_flock(descriptor) and os.path.samestat(os.fstat(descriptor), self._file.stat())
        except FileNotFoundError:
            return False
        except OSError:  # the file system has no flock, so the lease must do
            return True

    def _take_lease(self, lease: SoftFileLease) -> bool:
        if last_beat := _last_beat(lease):
            is_first_look, silent = self._silence.sign is None, self._silence.observe(last_beat)
            if silent < SILENT_SECONDS and not _has_died_here(lease):
                self._is_in_doubt = is_first_look or silent > 0
                return False
            self._silence = Silence()
            lease.force_break()
        try:
            lease.acquire(timeout=0)
        except Timeout:
            return False
        except OSError as error:  # `mlip cache --prune` is what makes room, so it must do without a lease
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
        if last_beat:
            time.sleep(SETTLING_SECONDS)
        return _is_ours(lease)


def _unlock(descriptor: int, lease: SoftFileLease) -> None:
    with contextlib.suppress(OSError):
        lease.release()
    with contextlib.suppress(OSError):  # closing is not enough: a process that was forked meanwhile shares the lock
        fcntl.flock(descriptor, fcntl.LOCK_UN)


def _is_ours(lease: SoftFileLease) -> bool:
    """Read the lease's file now, since its heartbeat notices a loss only later. A full disk leaves nothing to read."""
    return not lease.is_locked or getattr(lease.owner, "token", None) == lease.token


def _last_beat(lease: SoftFileLease) -> tuple[int, int] | None:
    """Return the inode and time of the lease's file, if any. It is opened, or NFS would answer from its cache."""
    try:
        with open(lease.lock_file, "rb") as file:
            status = os.fstat(file.fileno())
    except FileNotFoundError:
        return None
    except PermissionError:  # another user's
        status = os.stat(lease.lock_file)
    return status.st_ino, status.st_mtime_ns


def _has_died_here(lease: SoftFileLease) -> bool:
    """Return whether the holder is known to be gone, which only the same host and process namespace can tell."""
    here = socket.gethostname()
    with contextlib.suppress(OSError):  # filelock marks the name in any namespace but the kernel's first
        here += "" if (inode := os.stat("/proc/self/ns/pid").st_ino) == 0xEFFFFFFC else f"?pidns-{inode:x}"
    try:
        if (owner := lease.owner) and owner.hostname == here:
            os.kill(owner.pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
