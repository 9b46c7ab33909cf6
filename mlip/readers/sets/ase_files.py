"""Read ASE's own objects and files: `Atoms`, trajectories and databases."""

import contextlib
import sqlite3
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from ase.constraints import FixAtoms, FixCartesian, FixedLine, FixedPlane, FixScaled

from mlip.core.errors import UserError
from mlip.core.quantities import LABELS
from mlip.readers.labels import is_label_key
from mlip.readers.limits import FREE_EXPANSION, MAX_DELETED_ROWS, check_expansion
from mlip.readers.raw import FLAG_COLUMNS, Format, RawFrame

_PER_ATOM = {label.name: label.per_atom for label in LABELS} | {"free_energy": False}
_OWN_CALCULATOR = "mlipcalculator"  # the calculator's name as ASE records it
_PREDICTED = (
    "the results are not used as labels, since mlip's own calculator gave them; to learn from them all the same, "
    "give such files as --datadir alone, or convert them to extended XYZ"
)
_DB_TABLES = ("systems", "information", "species", "keys", "text_key_values", "number_key_values")


def from_atoms(atoms: Atoms, extra: dict[str, Any] | None = None) -> RawFrame:
    """Convert an `Atoms`. Labels come from the calculator's results, since `get_forces` zeroes fixed atoms."""
    info = atoms.info | (extra or {})
    arrays = {key: value for key, value in atoms.arrays.items() if key not in ("numbers", "positions")}
    for key, value in info.items():  # a database keeps values of each atom among those of the frame
        if isinstance(value, list | np.ndarray) and len(value) == len(atoms) and "forc" in key.lower():
            arrays[key] = np.asarray(value)
    if atoms.constraints:
        arrays["move_mask"] = _move_mask(atoms)
    results = getattr(atoms.calc, "results", {})
    for key, per_atom in _PER_ATOM.items():
        store = arrays if per_atom else info
        if results.get(key) is not None:
            if key in store:  # two values under one name: both stay candidates
                store[f"info_{key}"] = store[key]
            store[key] = np.asarray(results[key])
    is_predicted = getattr(atoms.calc, "name", "") == _OWN_CALCULATOR
    return RawFrame(
        atoms.numbers, atoms.positions, atoms.cell.array, atoms.pbc, info, arrays, is_predicted=is_predicted
    )


def _move_mask(atoms: Atoms) -> np.ndarray:
    """Return where atoms may move, `[atoms, 3]`. Constraints on bonds or on the centre of mass fix no atom."""
    moves = np.ones((len(atoms), 3), bool)
    for constraint in atoms.constraints:
        if isinstance(constraint, FixCartesian | FixScaled):
            moves[constraint.index] &= ~constraint.mask
        elif isinstance(constraint, FixAtoms | FixedLine | FixedPlane):
            moves[constraint.index] = False
    return moves


def without_labels(frame: RawFrame) -> RawFrame:
    """Drop a predicted frame's results, and the labels that dynamics carried along from its first structure."""
    info = {key: value for key, value in frame.info.items() if not is_label_key(key)}
    arrays = {key: value for key, value in frame.arrays.items() if key in FLAG_COLUMNS}
    return replace(frame, info=info, arrays=arrays, lost=_PREDICTED)


def read_atoms(atoms: Atoms) -> RawFrame:
    """Convert a structure that the caller passed. One calculator that served several holds only the last results."""
    if not isinstance(atoms, Atoms):
        raise UserError(f"expected an ase.Atoms but found a {type(atoms).__name__}")
    if getattr(atoms.calc, "results", None) and {"numbers", "positions", "cell"} & set(atoms.calc.check_state(atoms)):
        raise UserError(
            "its calculator holds the results of another structure; keep each frame's labels in a "
            "SinglePointCalculator of its own, or in its info and arrays"
        )
    return from_atoms(atoms)


def read_traj(path: str) -> Iterator[RawFrame]:
    from ase.io.trajectory import TrajectoryReader

    try:
        with TrajectoryReader(path) as trajectory:  # unlike `ase.io.read`, it cannot fall back on the old pickle format
            for index in range(len(trajectory)):
                yield from_atoms(trajectory[index])
    except MemoryError:  # ASE allocates whatever the file claims, and holds only one frame at a time
        raise UserError("the file claims an array too large for memory; check that it is whole") from None


def read_db(path: str) -> Iterator[RawFrame]:
    import ase.db

    # ASE would add its tables to any other SQLite file, so look first.
    with contextlib.closing(sqlite3.connect(f"{Path(path).as_uri()}?mode=ro", uri=True)) as connection:
        kinds = dict(connection.execute("SELECT lower(name), type FROM sqlite_master"))
    # A view in the place of a table can compute rows for ever.
    if "systems" not in kinds or any(kinds.get(name) == "view" for name in _DB_TABLES):
        raise UserError("the file is empty or not an ASE database; remove it from the data folder")
    database, last = ase.db.connect(path, type="db", use_lock_file=False, serial=True), 0
    while rows := list(database.select(f"id>{last}", sort="id", limit=500)):  # one query would fetch every row
        yield from map(_from_row, rows)
        last = rows[-1].id


def read_lmdb(path: str) -> Iterator[RawFrame]:
    import ase.db

    try:
        _check_lmdb(path)
        database = ase.db.connect(path, type="aselmdb", use_lock_file=False, serial=True, readonly=True)
    except ImportError:
        raise UserError("reading .aselmdb needs the aselmdb extra: pip install ase-db-backends") from None
    with database:
        yield from map(_from_row, database.select())


def _check_lmdb(path: str) -> None:
    """Refuse a huge database first: ASE inflates each record whatever its size, and lists every id up to the next."""
    import lmdb

    with lmdb.open(path, subdir=False, readonly=True, lock=False) as records, records.begin(buffers=True) as reading:
        for _, record in reading.cursor():
            if len(record) > FREE_EXPANSION // 1100:  # zlib cannot expand a shorter record beyond that
                _check_record(record)
        next_id = reading.get(b"nextid")
        if next_id and int(zlib.decompress(next_id)) > records.stat()["entries"] + MAX_DELETED_ROWS:
            raise UserError(f"its missing rows are beyond the limit of {MAX_DELETED_ROWS:,}; write the database anew")


def _check_record(record: bytes | memoryview) -> None:
    inflater, size, step = zlib.decompressobj(), 0, 1 << 14
    for start in range(0, len(record), step):
        size += len(inflater.decompress(record[start : start + step]))
        check_expansion(size, start + step)


def _from_row(row: Any) -> RawFrame:
    return from_atoms(row.toatoms(), dict(row.get("data") or {}) | row.key_value_pairs)


FORMATS = [
    Format("traj", "ASE .traj", read_traj, names=r".+\.traj", needs_plain_file=True),
    Format("db", "ASE .db", read_db, names=r"(?!thumbs\.db$).+\.db", needs_plain_file=True),
    Format("aselmdb", ".aselmdb", read_lmdb, names=r".+\.aselmdb", needs_plain_file=True),
]
