"""The states of a cache, and those among them that follow from its data."""

import enum
import os
from pathlib import Path
from typing import Any

from mlip.core.errors import UserError
from mlip.data.cache.identity import Checksums, files_of, stamp
from mlip.data.cache.integrity import MANIFEST
from mlip.readers.discovery.files import find_sources


class State(enum.StrEnum):
    CURRENT = "current"
    IN_USE = "in use"
    BUILDING = "being built"
    RESERVED = "needed by a stopped run"
    UNKNOWN = "cannot be checked"
    FOREIGN = "holds other files"
    OTHER_RELEASE = "of another release"
    GONE = "source gone"
    CHANGED = "source changed"
    OUTDATED = "outdated"
    DAMAGED = "damaged"
    ABANDONED = "abandoned draft"

    @property
    def is_stale(self) -> bool:
        return self in (State.GONE, State.CHANGED, State.OUTDATED, State.DAMAGED, State.ABANDONED)


def source_state(manifest: dict[str, Any], checksums: Checksums) -> State:
    """Whether the data is still what the cache was built from. Raises an OSError where it may not be read."""
    if _is_gone(manifest["path"]):
        return State.GONE
    if any(map(_is_gone, manifest["checksums"])):
        return State.CHANGED
    try:
        files = set(files_of(find_sources(manifest["path"])[0]))
    except UserError:
        return State.UNKNOWN
    # Only a gain counts here: a search also passes over files that it may not read.
    if files - set(map(tuple, manifest["files"])):
        return State.CHANGED
    return State.CURRENT if checksums.of(stamp(manifest["checksums"])) == manifest["checksums"] else State.CHANGED


def untracked_state(folder: Path, manifest: dict[str, Any]) -> State:
    """An earlier release may still be installed and need the cache, so it goes only if its data has."""
    if not isinstance(path := manifest.get("path"), str) or not os.path.isabs(path):
        return State.OTHER_RELEASE
    if _is_gone(path):
        return State.GONE
    built = (folder / MANIFEST).stat().st_mtime
    names = [source["name"] for source in manifest.get("sources", [])]
    files = [Path(path)] if names == [Path(path).name] else [Path(path, name) for name in names]
    is_changed = any(_is_gone(file) or file.stat().st_mtime > built for file in files)
    return State.CHANGED if is_changed else State.OTHER_RELEASE


def _is_gone(path: str | Path) -> bool:
    """Raises for a path that may not be looked at, which is not the same as gone."""
    try:
        os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return True
    return False
