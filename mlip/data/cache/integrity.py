"""Tell whether a cache's files still hold what was written."""

import contextlib
import json
import zlib
from pathlib import Path
from typing import Any

from mlip.system.atomic import checksum

MANIFEST = "manifest.json"
DAMAGE_MARK = "damaged"  # a file that says what was found

SMALL_BYTES = 256 << 20  # a cache up to this size is checked whole when it is opened
_ALWAYS_CHECKED = ("table.bin", "composition.bin")  # every start reads these whole in any case


class Damaged(Exception):
    """A file of a cache is not as it was written. The message names it."""


def write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    (folder / MANIFEST).write_text(json.dumps(manifest | {"own_crc": _crc_of_json(manifest)}))


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except FileNotFoundError:
        raise Damaged(f"{MANIFEST} is missing") from None
    except ValueError:
        manifest = None
    if not isinstance(manifest, dict) or manifest.pop("own_crc", None) != _crc_of_json(manifest):
        raise Damaged(f"{MANIFEST} has changed")
    return manifest


def check_files(folder: Path, manifest: dict[str, Any]) -> None:
    """Raise `Damaged` if any file has another size, or, in as many as a start can afford to read, other content."""
    with contextlib.suppress(FileNotFoundError):
        raise Damaged((folder / DAMAGE_MARK).read_text(errors="replace") or "found by an earlier job")
    is_small = sum(manifest["bytes"].values()) <= SMALL_BYTES
    for name, size in manifest["bytes"].items():
        path, is_read = folder / name, is_small or name in _ALWAYS_CHECKED
        try:
            if path.stat().st_size != size or (is_read and checksum(path) != manifest["crcs"][name]):
                raise Damaged(f"{name} has changed")
        except FileNotFoundError:  # scratch disks are purged file by file
            raise Damaged(f"{name} is missing") from None


def mark_damaged(folder: Path, finding: str) -> bool:
    """Have the next start rebuild the cache. Return False if the folder cannot be written."""
    with contextlib.suppress(OSError):  # on a full disk the mark may stay empty, and still counts
        (folder / DAMAGE_MARK).write_text(finding)
    return (folder / DAMAGE_MARK).exists()


def _crc_of_json(value: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(value).encode())
