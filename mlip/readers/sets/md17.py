"""Read MD17 and rMD17 archives. Nothing in them is unpickled."""

import math
import os
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from mlip.core.errors import UserError
from mlip.graph.neighbors import MAX_ATOMS
from mlip.readers.limits import check_expansion
from mlip.readers.raw import Format, RawFrame

_MD17 = ("z", "R", "E", "F")
_REVISED_MD17 = ("nuclear_charges", "coords", "energies", "forces")
_UNITS = {
    "e_unit": {"kcalmol": "kcal/mol", "kjmol": "kJ/mol", "ev": "eV"}
    | dict.fromkeys(("hartree", "ha", "au"), "Hartree"),
    "r_unit": dict.fromkeys(("ang", "angstrom", "a", "å"), "Angstrom") | dict.fromkeys(("bohr", "au"), "Bohr"),
}


def why_not_md17(path: Path) -> tuple[str, bool] | None:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except zipfile.BadZipFile:  # perhaps truncated data, which the reader will say
        return None
    if {"R.npy", "coords.npy"} & set(names):
        return None
    may_be_frames = any(re.search("pos|coord|xyz|forc|energ", name.lower()) for name in names)
    return "has no array R or coords, as MD17 and rMD17 do; if it holds frames, name its arrays so", may_be_frames


def read_md17(path: str) -> Iterator[RawFrame]:
    """Yield the frames, in kcal/mol and Å unless the archive has sGDML's `e_unit` and `r_unit`."""
    with zipfile.ZipFile(path) as archive:
        keys = _keys(archive)
        check_expansion(sum(member.file_size for member in archive.infolist()), os.path.getsize(path))
        numbers_key, positions_key, energy_key, forces_key = _MD17 if "R" in keys else _REVISED_MD17
        if numbers_key not in keys or positions_key not in keys:
            raise UserError(f"expected the arrays {_MD17} or {_REVISED_MD17}, but it has {', '.join(keys)}")
        if periodic := [key for key in keys if re.fullmatch("lattices?|cells?|box", key.lower())]:
            raise UserError(f"the meaning of {periodic[0]} in an .npz is not standard; convert it to extended XYZ")
        numbers = _whole(archive, numbers_key)
        if numbers.ndim != 1 or not 0 < len(numbers) <= MAX_ATOMS:
            raise UserError(f"{numbers_key} must list the atoms of one molecule, up to the limit of {MAX_ATOMS:,}")
        units = _unit(archive, "e_unit", "kcal/mol"), _unit(archive, "r_unit", "Angstrom")
        scalars = [key for key in (energy_key, "old_energies") if key in keys]
        vectors = [key for key in (positions_key, forces_key, "old_forces") if key in keys]
        label_keys = {"energy": energy_key, "forces": forces_key}
        for values in zip(*(_stream(archive, key) for key in scalars + vectors), strict=True):
            info = dict(zip(scalars, values, strict=False))
            arrays = {key: v.reshape(len(numbers), 3) for key, v in zip(vectors, values[len(scalars) :], strict=True)}
            positions = arrays.pop(positions_key).astype(float)
            yield RawFrame(numbers, positions, np.zeros((3, 3)), np.zeros(3, bool), info, arrays, units, label_keys)


def _keys(archive: zipfile.ZipFile) -> list[str]:
    return [name.removesuffix(".npy") for name in archive.namelist()]


def _unit(archive: zipfile.ZipFile, key: str, default: str) -> str:
    """Return the unit's standard name, or the file's own words if they are unknown."""
    if key not in _keys(archive):
        return default
    text = _whole(archive, key).item()
    text = text.decode(errors="replace") if isinstance(text, bytes) else str(text)
    return _UNITS[key].get(re.sub(r"[^a-zå]", "", text.lower()), text[:40])


def _header(archive: zipfile.ZipFile, key: str, file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Return an array's shape, Fortran order and type. It checks the size, as NumPy allocates whatever is claimed."""
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, fortran_order, dtype = read_header(file)
    if math.prod(shape) * dtype.itemsize > archive.getinfo(f"{key}.npy").file_size:
        raise UserError(f"{key} claims the shape {shape}, which is more than it holds; check that the file is whole")
    return shape, fortran_order, dtype


def _whole(archive: zipfile.ZipFile, key: str) -> np.ndarray:
    with archive.open(f"{key}.npy") as file:
        _header(archive, key, file)
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)


def _stream(archive: zipfile.ZipFile, key: str) -> Iterator[np.ndarray]:
    """Yield an array's items along its first axis without holding it all: an archive has up to a million frames."""
    with archive.open(f"{key}.npy") as file:
        shape, fortran_order, dtype = _header(archive, key, file)
        if dtype.kind not in "iuf":
            raise UserError(f"{key} does not hold plain numbers, and pickled objects are never loaded")
        if fortran_order:
            yield from _whole(archive, key)
        else:
            size = int(np.prod(shape[1:])) * dtype.itemsize
            for _ in range(shape[0]):
                yield np.frombuffer(file.read(size), dtype).reshape(shape[1:])


FORMAT = Format("npz", "MD17 .npz", read_md17, names=r".+\.npz", objection=why_not_md17, needs_plain_file=True)
