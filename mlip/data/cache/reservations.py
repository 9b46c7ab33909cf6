"""Record which runs need a cache in order to resume."""

import contextlib
import hashlib
import os
from pathlib import Path

from mlip.data.cache.store import Store


def reserve(store: Store, run_folder: Path) -> None:
    """Keep `mlip cache --prune` from this cache while the run is unfinished, if the cache can be written."""
    with contextlib.suppress(OSError):
        path = os.fsencode(os.path.realpath(run_folder))
        note = store.folder / f"run-{hashlib.sha256(path).hexdigest()[:16]}"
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
