"""Find and read the folders `checkpoints/step-N`, which are checked before use. docs/formats.md has their layout."""

import contextlib
import json
import logging
import re
from dataclasses import dataclass
from pathlib import Path

from mlip.core.errors import UserError
from mlip.models.file.model_file import MODEL_NAME
from mlip.parallel.storage import checksum
from mlip.system.owned_folder import OwnedFolder
from mlip.training.progress import Progress
from mlip.workflows.train.record import Record
from mlip.workflows.upgrades import CHECKPOINT_VERSION, upgraded_checkpoint

log = logging.getLogger(__name__)

BEST_NAME, STATE_NAME, MANIFEST_NAME = "best.safetensors", "state.json", "manifest.json"
_DAMAGE = (OSError, ValueError, KeyError, TypeError, AttributeError)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    progress: Progress
    record: Record


def checkpoint_folders(parent: Path) -> list[Path]:
    """Return the folders that are named like checkpoints, the newest first."""
    folders = [path for path in parent.glob("step-*") if re.fullmatch(r"step-[0-9]+", path.name)]
    return sorted(folders, key=lambda path: int(path.name[5:]), reverse=True)


def newest_checkpoint(parent: Path, owner: OwnedFolder | None = None) -> Checkpoint | None:
    """Return the newest that is whole. The folder's `owner` also renames the damaged ones after it."""
    damaged: dict[Path, str] = {}
    for folder in checkpoint_folders(parent):
        try:
            checkpoint = _read(folder)
        except UserError:
            raise
        except _DAMAGE as error:
            damaged[folder] = str(error)
            continue
        for bad, cause in damaged.items():
            if owner:
                log.warning("%s is damaged (%s); falling back to %s", bad, cause, folder.name)
                owner.remove(aside := bad.with_name(f"damaged-{bad.name}"))
                owner.publish(bad, aside)
        return checkpoint
    if damaged:
        causes = "; ".join(f"{folder.name}: {cause}" for folder, cause in damaged.items())
        raise UserError(f"every checkpoint in {parent} is damaged ({causes}); restore one, or choose a new run_dir")
    return None


def glance_at_newest(parent: Path) -> Checkpoint | None:
    """Return the newest whose record and model are whole. This is cheap enough for every rank to do at its start."""
    for folder in checkpoint_folders(parent):
        with contextlib.suppress(*_DAMAGE):  # which `newest_checkpoint` reports
            return _read(folder, only=(STATE_NAME, MODEL_NAME))
    return None


def _read(folder: Path, only: tuple[str, ...] = ("",)) -> Checkpoint:
    """Read a checkpoint, after checking those of its files whose names begin with one of `only`."""
    manifest = json.loads((folder / MANIFEST_NAME).read_text())
    if (version := manifest["format_version"]) > CHECKPOINT_VERSION:
        raise UserError(
            f"{folder} has format version {version}, and this mlip reads up to {CHECKPOINT_VERSION}; "
            "install a newer mlip"
        )
    for name, expected in manifest["checksums"].items():
        path = folder / Path(name).name
        if name.startswith(only) and (not path.is_file() or checksum(path) != expected):
            raise ValueError(f"{name} is missing or does not match its checksum")
    state = upgraded_checkpoint(json.loads((folder / STATE_NAME).read_text()), version, folder)
    return Checkpoint(folder, Progress(**state["progress"]), Record(**state["record"]))
