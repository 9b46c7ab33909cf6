"""Name the states of a cache, and tell whether its data has changed."""

import enum
import os
from pathlib import Path
from typing import Any

from mlip.core.errors import UserError
from mlip.data.cache.identity import Checksums, files_of, stamp
from mlip.readers.discovery.files import find_sources


class CacheState(enum.StrEnum):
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
        return self.name in ("GONE", "CHANGED", "OUTDATED", "DAMAGED", "ABANDONED")


def source_state(manifest: dict[str, Any], checksums: Checksums) -> CacheState:
    """Return whether the cache's data is current, changed or gone. Raise an OSError where it may not be read."""
    if _is_gone(manifest["path"]):
        return CacheState.GONE
    if any(map(_is_gone, manifest["checksums"])):
        return CacheState.CHANGED
    try:
        files = set(files_of(find_sources(manifest["path"])[0]))
    except UserError:
        return CacheState.UNKNOWN
    # Only a gain counts here: a search also passes over files that it may not read.
    if files - set(map(tuple, manifest["files"])):
        return CacheState.CHANGED
    is_same = checksums.of(stamp(manifest["checksums"])) == manifest["checksums"]
    return CacheState.CURRENT if is_same else CacheState.CHANGED


def _is_gone(path: str | Path) -> bool:
    """Return whether nothing is at `path`. Raise for a path that may not be looked at, which is not the same."""
    try:
        os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return True
    return False
