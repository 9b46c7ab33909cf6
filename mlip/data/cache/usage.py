"""Record which caches are being read, so that none is removed under its reader.

Each reader holds a shared lock on one of its files, whose time is that of the last use. A `Lock` is no use for that: it
needs a folder that it can write, and a cache may be read-only.
"""

import contextlib
import fcntl
import os
import time
import weakref
from collections.abc import Iterator
from pathlib import Path

from mlip.system.locks import try_flock

USE_FILE = "used"


def hold(folder: Path, owner: object) -> None:
    """Count the cache as in use while `owner` lives. A cache that cannot be locked can still be read."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder / USE_FILE, os.O_RDONLY | os.O_CREAT, 0o666)
        weakref.finalize(owner, os.close, descriptor)
        for _ in range(100):
            try:
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
                break
            except BlockingIOError:  # `mlip cache` is looking at it
                time.sleep(0.05)
        os.utime(descriptor)


@contextlib.contextmanager
def readers_excluded(folder: Path) -> Iterator[bool]:
    """Yield whether the cache is free of readers. If it is, new ones wait until the block ends."""
    path = folder / USE_FILE
    if not path.exists():
        yield True
        return
    # NFS grants an exclusive lock only on a file that is open for writing.
    with open(path, "r+b" if os.access(path, os.W_OK) else "rb") as file:
        yield try_flock(file.fileno())
