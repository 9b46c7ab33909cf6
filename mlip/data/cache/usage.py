"""Record who needs a cache: the processes that read it, and the stopped runs that will resume on it.

Each reader holds a shared lock on one of its files, whose time is that of the last use. A `Lock` is no use for that: it
needs a folder that it can write, and a cache may be read-only.
"""

import contextlib
import fcntl
import hashlib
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


def reserve(folder: Path, run_folder: Path) -> None:
    """Keep `mlip cache --prune` from this cache while the run is unfinished, if the cache can be written."""
    with contextlib.suppress(OSError):
        path = os.fsencode(os.path.realpath(run_folder))
        note = folder / f"run-{hashlib.sha256(path).hexdigest()[:16]}"
        if not note.exists() or note.read_bytes() != path:
            note.write_bytes(path)


def stopped_runs(folder: Path) -> list[Path]:
    """Return the runs that reserved this cache and can resume."""
    paths = [os.fsdecode(note.read_bytes()) for note in sorted(folder.glob("run-" + "[0-9a-f]" * 16))]
    return [Path(path) for path in paths if os.path.isabs(path) and _can_resume(Path(path))]


def _can_resume(run: Path) -> bool:
    try:
        has_checkpoint = any(name.startswith("step-") for name in os.listdir(run / "checkpoints"))
        return has_checkpoint and not (run / "metrics.json").exists()
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False
    except OSError:  # another user's run, perhaps
        return True
