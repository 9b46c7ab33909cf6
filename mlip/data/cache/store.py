"""The cache's files: a table with a row per frame, and flat arrays that the rows point into."""

import json
import mmap
import operator
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mlip.quantities import QUANTITIES

VERSION = 3  # raise it whenever the layout, or what a reader makes of a file, changes

# Stopped runs and model files hold digests of `content_hash`, so it covers the same labels for good. Any other
# quantity has a hash of its own, which counts only for the runs that use it.
IN_CONTENT_HASH = ("energy", "forces", "stress")

# name: (what its items belong to, the type of one item)
ARRAYS = {
    "numbers": ("atom", np.dtype("u1")),
    "positions": ("atom", np.dtype(("<f8", 3))),
    **{name: ("atom", np.dtype(("<f8", one.shape))) for name, one in QUANTITIES.items() if one.per_atom},
    "pairs": ("pair", np.dtype(("<i4", 2))),
    "shifts": ("pair", np.dtype(("<i2", 3))),
    "composition": ("element", np.dtype(("<i4", 2))),  # atomic number, count
    "info": ("letter", np.dtype("u1")),  # JSON
}
SPANS = ("atom", "pair", "element", "letter")
ROW = np.dtype(
    [
        *[(f"{span}_start", "<i8") for span in SPANS],
        *[(f"{span}s", "<i8") for span in SPANS],
        ("source", "<i8"),
        ("frame", "<i8"),  # its place in the source, from 0
        ("geometry_hash", "<u8"),
        ("content_hash", "<u8"),
        *[(f"{name}_hash", "<u8") for name in QUANTITIES if name not in IN_CONTENT_HASH],
        ("cell", "<f8", (3, 3)),
        ("volume", "<f8"),
        *[(name, "<f8", one.shape) for name, one in QUANTITIES.items() if not one.per_atom],
        ("weight", "<f8"),
        # Summaries, so that statistics and audits never walk the flat arrays.
        ("force_squares", "<f8"),
        ("force_max", "<f8"),
        ("shortest", "<f8"),  # Å; inf with no pair
        ("shortest_ratio", "<f8"),  # over the sum of that pair's covalent radii
        ("push", "<f8"),  # the force that drives that pair apart
        ("work", "<f8"),  # the energy change that the forces imply since the frame before; NaN if that is far
        ("pbc", "?", 3),
        *[(f"has_{name}", "?") for name in QUANTITIES],
        ("lone", "?"),  # an isolated atom
    ],
    align=True,
)
_ROW_VALUES = operator.itemgetter(*ROW.names or ())


class StoreWriter:
    """Appends frames, or whole stores, to the files of a new store."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self.files = {name: (folder / f"{name}.bin").open("wb", buffering=1 << 18) for name in (*ARRAYS, "table")}
        self.ends = dict.fromkeys(SPANS, 0)

    def __enter__(self) -> "StoreWriter":
        return self

    def __exit__(self, *_: object) -> None:
        for file in self.files.values():
            file.close()

    def add(self, row: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        for name, (span, dtype) in ARRAYS.items():
            self.files[name].write(arrays[name].astype(dtype.base, copy=False).tobytes())
            row[f"{span}s"] = len(arrays[name])
        for span in SPANS:
            row[f"{span}_start"] = self.ends[span]
            self.ends[span] += row[f"{span}s"]
        self.files["table"].write(np.array(_ROW_VALUES(row), ROW).tobytes())

    def absorb(self, part: Path, source: int, first_frame: int) -> None:
        """Move the frames of another store to the end of this one."""
        starts = dict(self.ends)
        with open(part / "table.bin", "rb") as file:
            while len(rows := np.fromfile(file, ROW, 10_000)):
                for span in SPANS:
                    rows[f"{span}_start"] += starts[span]
                    self.ends[span] += int(rows[f"{span}s"].sum())
                rows["source"] = source
                rows["frame"] += first_frame
                self.files["table"].write(rows.tobytes())
        for name in ARRAYS:
            with open(part / f"{name}.bin", "rb") as file:
                shutil.copyfileobj(file, self.files[name], 1 << 20)
        shutil.rmtree(part)


class Store:
    """A finished store, mapped read-only, so that all processes on a machine share its pages."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest: dict[str, Any] = json.loads((folder / "manifest.json").read_text())
        for name, size in self.manifest["bytes"].items():
            if (folder / name).stat().st_size != size:
                raise ValueError(f"{folder / name} is damaged")
        self.names: list[str] = [source["name"] for source in self.manifest["sources"]]
        self.table = np.frombuffer(_map(folder / "table.bin"), ROW)
        self._maps = {name: _map(folder / f"{name}.bin") for name in ARRAYS}
        self.arrays = {name: np.frombuffer(self._maps[name], dtype) for name, (_, dtype) in ARRAYS.items()}

    def gather(self, name: str, rows: np.ndarray, dtype: Any = None) -> np.ndarray:
        """A fresh array with the items of `name` that belong to these table rows."""
        array = self.arrays[name]
        parts = (array[start : start + count] for start, count in _spans(name, rows))
        return np.concatenate([array[:0], *parts], dtype=dtype)

    def read_ahead(self, name: str, rows: np.ndarray) -> None:
        """Have the kernel fetch from disk, in the background, what `gather` will read."""
        mapped, size = self._maps[name], ARRAYS[name][1].itemsize
        if isinstance(mapped, mmap.mmap) and hasattr(mmap, "MADV_WILLNEED"):
            for start, count in _spans(name, rows):
                if count:
                    into_page = start * size % mmap.PAGESIZE
                    mapped.madvise(mmap.MADV_WILLNEED, start * size - into_page, count * size + into_page)


def _spans(name: str, rows: np.ndarray) -> Iterator[tuple[int, int]]:
    """Each row's first item and number of items."""
    span = ARRAYS[name][0]
    return zip(rows[f"{span}_start"].tolist(), rows[f"{span}s"].tolist(), strict=True)


def _map(path: Path) -> mmap.mmap | bytes:
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""
