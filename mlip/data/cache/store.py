"""Write and map a cache's files: a table with a row for each frame, and flat arrays that the rows point into."""

import contextlib
import mmap
import operator
import os
import shutil
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mlip.core.errors import TrainingError
from mlip.core.quantities import LABELS, QUANTITIES
from mlip.data.cache.integrity import check_files, mark_damaged, read_manifest
from mlip.data.cache.usage import hold
from mlip.readers.formats import READER_VERSION
from mlip.system.atomic import chunks

LAYOUT_VERSION = 0  # raise it whenever the files below, or what a row says of a frame, change
VERSION = LAYOUT_VERSION + READER_VERSION  # in a cache's name. Neither ever falls, so a change of either changes it
PREPARED = "prepared"  # the subfolder for results that are derived from the frames

# Stopped runs and model files hold digests of `content_hash`, so it covers the same labels for good. Any other
# quantity has a hash of its own, which counts only for the runs that use it.
IN_CONTENT_HASH = ("energy", "forces", "stress")

# name: (what its items belong to, the type of one item)
ARRAYS = {
    "numbers": ("atom", np.dtype("u1")),
    "positions": ("atom", np.dtype(("<f8", 3))),
    **{name: ("atom", np.dtype(("<f8", one.shape))) for name, one in QUANTITIES.items() if one.per_atom},
    "fixed": ("atom", np.dtype("?")),  # held in any direction, in a frame that has forces
    "pairs": ("pair", np.dtype(("<i4", 2))),
    "shifts": ("pair", np.dtype(("<i2", 3))),
    "composition": ("element", np.dtype(("<i4", 2))),  # atomic number, count
    "info": ("letter", np.dtype("u1")),  # JSON
}
SPANS = ("atom", "pair", "element", "letter")
ROW = np.dtype(
    [
        ("crc", "<u4"),  # of the rest of the row
        *[(f"{name}_crc", "<u4") for name in ARRAYS],  # of the frame's items in each array
        *[(f"{span}_start", "<i8") for span in SPANS],
        *[(f"{span}s", "<i8") for span in SPANS],
        ("source", "<i8"),
        ("frame", "<i8"),  # its place in the source, from 0
        ("geometry_hash", "<u8"),
        ("content_hash", "<u8"),
        ("fixed_hash", "<u8"),  # of which atoms are fixed
        ("type_hash", "<u8"),  # of the config_type; 0 with none
        ("head_hash", "<u8"),  # of the name under `data.head_by`; 0 with none
        *[(f"{name}_hash", "<u8") for name in QUANTITIES if name not in IN_CONTENT_HASH],
        ("cell", "<f8", (3, 3)),
        ("volume", "<f8"),
        *[(name, "<f8", one.shape) for name, one in QUANTITIES.items() if not one.per_atom],
        ("weight", "<f8"),
        *[(f"{label.name}_weight", "<f8") for label in LABELS],
        # Summaries, so that statistics and audits never walk the flat arrays.
        ("most_neighbors", "<i8"),  # of any one atom
        ("force_squares", "<f8"),
        ("force_max", "<f8"),
        ("fixed_atoms", "<i8"),
        ("free_force_squares", "<f8"),  # without the fixed atoms
        ("free_force_max", "<f8"),
        ("shortest", "<f8"),  # Å; inf with no pair
        ("shortest_ratio", "<f8"),  # over the sum of that pair's covalent radii
        ("push", "<f8"),  # the force that drives that pair apart
        ("charges_sum", "<f8"),  # of the atomic charges
        ("work", "<f8"),  # the energy change that the forces imply since the frame before; NaN if that is far
        ("pbc", "?", 3),
        *[(f"has_{name}", "?") for name in QUANTITIES],
        ("zeroed", "?"),  # the forces on the fixed atoms seem to have been replaced by zeros
        ("lone", "?"),  # an isolated atom
    ],
    align=True,
)
_ROW_VALUES = operator.itemgetter(*ROW.names or ())


class StoreWriter(contextlib.ExitStack):
    """A writer appends frames, or whole stores, to the files of a new store."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        super().__init__()  # it closes every file, even if a full disk fails the first
        paths = {name: folder / f"{name}.bin" for name in (*ARRAYS, "table")}
        self.streams = {name: self.enter_context(path.open("wb", buffering=1 << 18)) for name, path in paths.items()}
        self.crcs = dict.fromkeys(self.streams, 0)  # of all that `absorb` wrote to each file
        self.ends = dict.fromkeys(SPANS, 0)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with contextlib.suppress(OSError) if kind else contextlib.nullcontext():  # the first error is the one to tell
            super().__exit__(None, None, None)

    def add(self, row: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        for name, (span, dtype) in ARRAYS.items():
            content = arrays[name].astype(dtype.base, copy=False).tobytes()
            self.streams[name].write(content)
            row[f"{span}s"], row[f"{name}_crc"] = len(arrays[name]), zlib.crc32(content)
        for span in SPANS:
            row[f"{span}_start"] = self.ends[span]
            self.ends[span] += row[f"{span}s"]
        row["crc"] = 0  # the row is not final until it is absorbed
        self.streams["table"].write(np.array(_ROW_VALUES(row), ROW).tobytes())

    def absorb(self, part: Path, source: int, first_frame: int, progress: Callable[[], None]) -> None:
        """Move the frames of another store to the end of this one."""
        starts = dict(self.ends)
        with open(part / "table.bin", "rb") as file:
            while len(rows := np.fromfile(file, ROW, 10_000)):
                for span in SPANS:
                    rows[f"{span}_start"] += starts[span]
                    self.ends[span] += int(rows[f"{span}s"].sum())
                rows["source"] = source
                rows["frame"] += first_frame
                rows["crc"] = [zlib.crc32(row) for row in _without_crc(rows)]
                self._append("table", rows.view(np.uint8).tobytes())
        for name in ARRAYS:
            for chunk in chunks(part / f"{name}.bin"):
                self._append(name, chunk)
                progress()
        shutil.rmtree(part)

    def _append(self, name: str, content: bytes) -> None:
        self.streams[name].write(content)
        self.crcs[name] = zlib.crc32(content, self.crcs[name])


class Store:
    """A store is a finished cache, mapped read-only so that all processes on a machine share its pages.

    Opening raises `Damaged` for what it finds. Every read of a frame is checked too, and raises a TrainingError.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        hold(folder, self)
        self.manifest = read_manifest(folder)
        check_files(folder, self.manifest)
        self.is_temporary = "checksums" not in self.manifest  # it holds frames from memory, and its folder is gone
        self.records: list[dict[str, Any]] = self.manifest["sources"]  # what reading found in each source
        self.names: list[str] = [record["name"] for record in self.records]
        self._maps = {name: _map(folder / f"{name}.bin") for name in ARRAYS}
        self.arrays = {name: np.frombuffer(self._maps[name], dtype) for name, (_, dtype) in ARRAYS.items()}
        self.table = np.frombuffer(_map(folder / "table.bin"), ROW)
        self._table_file = (folder / "table.bin").stat()
        self._row_bytes = _without_crc(self.table)

    def total(self, counter: str) -> Counter[str]:
        """Return one of the counters in the records, such as `used`, added up over all sources."""
        return sum((Counter(record[counter]) for record in self.records), Counter())

    def rows(self, numbers: np.ndarray) -> np.ndarray:
        """Return a checked copy of these rows of the table."""
        rows = self.table[numbers]
        if [zlib.crc32(row.data) for row in self._row_bytes[numbers]] != rows["crc"].tolist():
            raise self._damage("table.bin has changed")
        return rows

    def gather(self, name: str, rows: np.ndarray, dtype: Any = None) -> np.ndarray:
        """Return a checked copy of the items in the array `name` that belong to these table rows."""
        array = self.arrays[name]
        parts = [array[start : start + count] for start, count in _spans(name, rows)]
        if [zlib.crc32(part.data) for part in parts] != rows[f"{name}_crc"].tolist():
            raise self._damage(f"{name}.bin has changed")
        return np.concatenate([array[:0], *parts], dtype=dtype)

    def info(self, number: int) -> bytes:
        """Return the JSON of one row. Grouping asks for that of every frame, for which `gather` is too slow."""
        row = self.table[number]
        start = row["letter_start"]
        content = self._maps["info"][start : start + row["letters"]]
        if not content or zlib.crc32(content) != row["info_crc"]:
            raise self._damage("info.bin has changed")
        return content

    def read_ahead(self, name: str, rows: np.ndarray) -> None:
        """Have the kernel fetch from disk, in the background, what `gather` will read."""
        mapped, size = self._maps[name], ARRAYS[name][1].itemsize
        if isinstance(mapped, mmap.mmap) and hasattr(mmap, "MADV_WILLNEED"):
            for start, count in _spans(name, rows):
                if count:
                    into_page = start * size % mmap.PAGESIZE
                    mapped.madvise(mmap.MADV_WILLNEED, start * size - into_page, count * size + into_page)

    def _damage(self, finding: str) -> TrainingError:
        try:
            is_replaced = not os.path.samestat(self._table_file, (self.folder / "table.bin").stat())
        except OSError:
            is_replaced = True
        # Another job may have rebuilt the folder already, while this one still maps the old files.
        is_settled = is_replaced or mark_damaged(self.folder, finding)
        hint = "Repeat" if is_settled else "Remove that folder or set data.cache_dir, and repeat"
        return TrainingError(
            f"the cache {self.folder} is damaged ({finding} since it was built). {hint} the command: "
            "it rebuilds the cache, and a run resumes from its last checkpoint"
        )


def _without_crc(rows: np.ndarray) -> np.ndarray:
    """Return the bytes that each row's `crc` covers, `[rows, bytes]`."""
    return rows.view(np.uint8).reshape(-1, ROW.itemsize)[:, ROW["crc"].itemsize :]


def _spans(name: str, rows: np.ndarray) -> Iterator[tuple[int, int]]:
    """Return each row's first item in the array `name`, and its number of items."""
    span = ARRAYS[name][0]
    return zip(rows[f"{span}_start"].tolist(), rows[f"{span}s"].tolist(), strict=True)


def _map(path: Path) -> mmap.mmap | bytes:
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""
