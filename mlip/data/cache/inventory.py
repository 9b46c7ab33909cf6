"""List the caches in a folder, and remove the stale ones."""

import contextlib
import json
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlip.data.cache.identity import Checksums
from mlip.data.cache.integrity import DAMAGE_MARK, MANIFEST, Damaged, check_files, read_manifest
from mlip.data.cache.reservations import stopped_runs
from mlip.data.cache.states import CacheState, source_state
from mlip.data.cache.store import ARRAYS, PREPARED, VERSION
from mlip.data.cache.usage import USE_FILE, readers_excluded
from mlip.system.locks import CLAIM_SUFFIX, Busy, Lock

_FAMILY = r"(?P<family>v(?P<version>\d+)-[0-9a-f]{16}(?:[0-9a-f]{8})?)"
_FOLDER = re.compile(_FAMILY + r"(-[0-9a-f]{16}|(?P<draft>\.building-[0-9a-f]{8}))?")
_NOTE = re.compile(_FAMILY + rf"\.(lock|lock{CLAIM_SUFFIX}|failed|progress|checksums)")
_ARRAY_FILES = {f"{name}.bin" for name in (*ARRAYS, "table")}
_OTHER_CONTENT = re.compile(rf"{MANIFEST}|{USE_FILE}|{DAMAGE_MARK}|{PREPARED}|run-[0-9a-f]{{16}}|part-\d+(\.progress)?")


@dataclass(frozen=True)
class CacheEntry:
    """An entry describes a cache, or the draft of one."""

    folder: Path
    size: int  # bytes
    source: str  # empty if it is not known
    last_use: float  # seconds since the epoch
    state: CacheState
    runs: list[Path]  # the stopped runs that need it


def list_caches(root: Path) -> list[CacheEntry]:
    """Return the caches and drafts, the most recently used first. Names that mlip does not give are left out."""
    entries = []
    for folder in root.iterdir() if root.exists() else ():
        if (name := _FOLDER.fullmatch(folder.name)) and folder.is_dir() and not folder.is_symlink():
            with contextlib.suppress(FileNotFoundError):  # a draft that has just been finished
                entries.append(_entry(folder, name))
    return sorted(entries, key=lambda entry: -entry.last_use)


def remove(entry: CacheEntry) -> bool:
    """Remove a stale entry, unless a process has come to need it since it was listed."""
    folder = entry.folder
    with contextlib.suppress(Busy, FileNotFoundError), _lock(folder), readers_excluded(folder) as is_free:
        # Between the listing and the lock, a job may have built a new cache under the same name.
        if is_free and not stopped_runs(folder) and _last_use(folder) == entry.last_use:
            (folder / MANIFEST).unlink(missing_ok=True)  # first, so that no reader opens what is half removed
            shutil.rmtree(folder)
            return True
    return False


def remove_notes(root: Path) -> int:
    """Remove the small files that builds leave beside the caches, where none is running, and return their number."""
    names = os.listdir(root) if root.exists() else []
    notes = {name for name in names if _NOTE.fullmatch(name) and (root / name).is_file()}
    with_caches = {_family(root / name) for name in names if _FOLDER.fullmatch(name)}
    removed = 0
    for family in {_family(root / name) for name in notes}:
        suffixes = [".failed", ".progress", ".lock"]  # the lock last, since it guards the others
        if family not in with_caches:
            suffixes.insert(0, ".checksums")
        with contextlib.suppress(Busy, OSError), _lock(family):
            for note in map(family.with_suffix, suffixes):
                note.unlink(missing_ok=True)
                removed += note.name in notes
            removed += f"{family.name}.lock{CLAIM_SUFFIX}" in notes  # it goes as the lock is released
    return removed


def _family(path: Path) -> Path:
    """Return the family of a cache, a draft or a note."""
    return path.with_name("-".join(path.stem.split("-")[:2]))


def _lock(path: Path) -> Lock:
    """Take the lock that a builder of this family holds. Raise `Busy` if one does."""
    return Lock(_family(path).with_suffix(".lock")).acquire(timeout=0)


def _entry(folder: Path, name: re.Match[str]) -> CacheEntry:
    size, source, runs = 0, "", []
    try:
        size, source, runs = _size(folder), _recorded(folder).get("path", ""), stopped_runs(folder)
        state = _draft_state(folder) if name["draft"] else _cache_state(folder, int(name["version"]), runs)
        if state.is_stale and not all(map(_is_ours, folder.rglob("*"))):
            state = CacheState.FOREIGN
    except OSError:
        state = CacheState.UNKNOWN
    return CacheEntry(folder, size, str(source), _last_use(folder), state, runs)


def _size(folder: Path) -> int:
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # a builder removes its parts as it goes
                size += Path(parent, name).lstat().st_size
    return size


def _last_use(folder: Path) -> float:
    try:
        return (folder / USE_FILE).stat().st_mtime
    except OSError:
        return folder.stat().st_mtime


def _recorded(folder: Path) -> dict[str, Any]:
    """Return the manifest without checking it, or an empty one if it cannot be parsed."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    return manifest if isinstance(manifest, dict) else {}


def _is_ours(path: Path) -> bool:
    is_known = path.name in _ARRAY_FILES or bool(_OTHER_CONTENT.fullmatch(path.name)) or path.parent.name == PREPARED
    return is_known or path.name.startswith(".nfs")  # NFS keeps a removed file under such a name while it is open


def _draft_state(folder: Path) -> CacheState:
    try:
        with _lock(folder):
            return CacheState.ABANDONED
    except Busy:
        return CacheState.BUILDING


def _cache_state(folder: Path, version: int, runs: list[Path]) -> CacheState:
    with readers_excluded(folder) as is_free:
        if not is_free:
            return CacheState.IN_USE
    if runs:
        return CacheState.RESERVED
    if version > VERSION:
        return CacheState.OTHER_RELEASE
    if version < VERSION:
        return CacheState.OUTDATED
    try:
        manifest = read_manifest(folder)
        state = source_state(manifest, Checksums(_family(folder)))
        if not state.is_stale:
            check_files(folder, manifest)
    except Damaged:
        return CacheState.DAMAGED
    return state
