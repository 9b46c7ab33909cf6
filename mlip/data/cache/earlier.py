"""The caches of earlier releases, from which a stopped run carries on where its files now read differently."""

import contextlib
import json
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mlip.config.schema import DataConfig
from mlip.core.quantities import LABELS, QUANTITIES
from mlip.data.cache.identity import Checksums, cache_root, stamp
from mlip.data.cache.integrity import MANIFEST, Damaged, check_files, read_manifest
from mlip.data.cache.rows import type_hash
from mlip.data.cache.states import State, untracked_state
from mlip.data.cache.store import ARRAYS, FIRST_TRACKED_VERSION, ROW, VERSION, Store, seal
from mlip.graph.slots import most_neighbors

# By the bytes in a row of the table, where each column starts. A column has had the same type in all versions.
_LAYOUTS = Path(__file__).with_name("earlier_rows.json")
_DEFAULTS = {f"{label.name}_weight": 1.0 for label in LABELS} | {name: one.default for name, one in QUANTITIES.items()}
_LATER_COUNTS = "unused", "unusable", "left_out", "conventions", "doubts", "contradictions"
_UNCOUNTED: dict[str, Any] = {name: {} for name in _LATER_COUNTS}


def earlier_stores(config: DataConfig, cutoff: float) -> Iterator[Store]:
    """The whole ones of this path and cutoff whose files have not changed since, the newest version first."""
    for folder in sorted(cache_root(config).glob("v*"), reverse=True):
        if (name := re.fullmatch(r"v(\d+)(-[0-9a-f]+)+", folder.name)) and (version := int(name[1])) < VERSION:
            with contextlib.suppress(Damaged, OSError, ValueError, LookupError):
                manifest = json.loads((folder / MANIFEST).read_bytes())
                is_of_data = os.path.samefile(manifest["path"], os.path.expanduser(config.path))
                if is_of_data and manifest["cutoff"] == cutoff and _is_unchanged(folder, manifest, version):
                    yield _EarlierStore(folder, version)


def _is_unchanged(folder: Path, manifest: dict[str, Any], version: int) -> bool:
    if version < FIRST_TRACKED_VERSION:
        return untracked_state(folder, manifest) is State.OTHER_RELEASE
    family = folder.with_name(folder.name.rpartition("-")[0])
    return Checksums(family).of(stamp(manifest["checksums"])) == manifest["checksums"]


class _EarlierStore(Store):
    """Its arrays are mapped as they are. Its table is copied into memory, with the columns that it lacks filled in."""

    def __init__(self, folder: Path, version: int) -> None:
        self.version = version
        super().__init__(folder)

    def _checked_manifest(self) -> dict[str, Any]:
        if self.version < FIRST_TRACKED_VERSION:
            manifest = json.loads((self.folder / MANIFEST).read_bytes())
            if any((self.folder / name).stat().st_size != size for name, size in manifest["bytes"].items()):
                raise Damaged("a file has another size")
        else:
            check_files(self.folder, manifest := read_manifest(self.folder))
        return manifest | {"sources": [_UNCOUNTED | record for record in manifest["sources"]]}

    def _mapped(self, name: str) -> Any:
        if f"{name}.bin" in self.manifest["bytes"]:
            return super()._mapped(name)
        return np.zeros(self.manifest["bytes"]["numbers.bin"], ARRAYS[name][1])  # an array of atoms that came later

    def _table(self) -> np.ndarray:
        content = self._mapped("table")
        frames = sum(one["read"] - one["skipped"] - sum(one["unused"].values()) for one in self.manifest["sources"])
        size = len(content) // max(frames, 1)
        offsets = json.loads(_LAYOUTS.read_bytes())[str(size)]
        layout: Any = {
            "names": list(offsets),
            "formats": [ROW[name] for name in offsets],
            "offsets": list(offsets.values()),
        }
        old, table = np.frombuffer(content, np.dtype(layout | {"itemsize": size})), np.zeros(frames, ROW)
        for name in ROW.names or ():
            table[name] = old[name] if name in offsets else self._column(name, old)
        seal(table)
        return table

    def _column(self, name: str, old: np.ndarray) -> Any:
        if (array := name.removesuffix("_crc")) != name:
            return [zlib.crc32(items.data) for items in self.items(array, old)]
        if name == "most_neighbors":
            return [most_neighbors(pairs) for pairs in self.items("pairs", old)]
        if name == "type_hash":
            return [type_hash(json.loads(text.tobytes())) for text in self.items("info", old)]
        return old[name.removeprefix("free_")] if name.startswith("free_") else _DEFAULTS.get(name, 0)
