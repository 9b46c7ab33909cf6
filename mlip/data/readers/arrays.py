"""Formats made of NumPy arrays: MD17 and rMD17 archives, and DeePMD folders. Nothing in them is unpickled."""

import math
import os
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from ase.data import atomic_numbers
from numpy.lib import format as npy

from mlip.data.neighbors import MAX_ATOMS
from mlip.data.readers.limits import check_expansion
from mlip.data.readers.raw import RawFrame
from mlip.errors import UserError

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
    """kcal/mol and Å, unless the archive has sGDML's `e_unit` and `r_unit`."""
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
    """The unit's standard name, or the file's own words if they are unknown."""
    if key not in _keys(archive):
        return default
    text = _whole(archive, key).item()
    text = text.decode(errors="replace") if isinstance(text, bytes) else str(text)
    return _UNITS[key].get(re.sub(r"[^a-zå]", "", text.lower()), text[:40])


def _header(archive: zipfile.ZipFile, key: str, file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """An array's shape, whether it is in Fortran's order, and its type. NumPy allocates whatever a header claims."""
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
    """An array's items along its first axis, without holding it all: an MD17 archive has up to a million frames."""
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


def read_deepmd(path: str) -> Iterator[RawFrame]:
    """eV and Å. The box's rows are lattice vectors; the virial is in eV, in the order xx xy xz yx ... zz."""
    system = Path(path)
    if not (system / "type_map.raw").is_file():
        raise UserError("type_map.raw is missing; write it with the element of each type, one a line")
    names = (system / "type_map.raw").read_text("utf-8-sig").split()
    elements = np.array([atomic_numbers.get(name.capitalize(), 0) for name in names])
    fixed_types = np.array((system / "type.raw").read_text("utf-8-sig").split(), float).astype(int)
    periodic = not (system / "nopbc").exists()

    for folder in sorted(entry for entry in system.glob("set.*") if entry.is_dir()) or [system]:
        arrays = _load_set(folder, len(fixed_types), periodic)
        for index in range(len(arrays["coord"])):
            frame = {name: np.array(array[index], float) for name, array in arrays.items()}
            types = frame["real_atom_types"].astype(int) if "real_atom_types" in frame else fixed_types
            real = types >= 0  # the mixed format pads with virtual atoms
            if types.max() >= len(elements) or not elements[types[real]].all():
                raise UserError(f"type_map.raw ({' '.join(names)[:400]}) must name a chemical element for every type")
            cell = frame["box"].reshape(3, 3) if periodic else np.zeros((3, 3))
            info = {name: frame[name] for name in frame.keys() & {"energy", "virial"}}
            by_atom = {name: frame[name].reshape(-1, 3)[real] for name in frame.keys() & {"coord", "force"}}
            yield RawFrame(elements[types[real]], by_atom.pop("coord"), cell, np.full(3, periodic), info, by_atom)


def _load_set(folder: Path, atoms: int, periodic: bool) -> dict[str, np.ndarray]:
    """The arrays of a `set.*` folder, or of a system in raw text, each as [frames, values]."""
    widths = {"coord": 3 * atoms, "box": 9, "energy": 1, "force": 3 * atoms, "virial": 9, "real_atom_types": atoms}
    arrays: dict[str, np.ndarray] = {}
    for name, width in widths.items():
        if (file := folder / f"{name}.npy").is_file():
            array = np.load(file, mmap_mode="r", allow_pickle=False)
        elif (file := folder / f"{name}.raw").is_file():
            array = np.loadtxt(file, encoding="utf-8-sig")
        elif name == "coord" or (name == "box" and periodic):
            hint = " (mark molecules with a nopbc file)" if name == "box" else ""
            raise UserError(f"{folder.name}/{name}.npy is missing{hint}")
        else:
            continue
        frames = len(arrays["coord"]) if arrays else array.size // width
        if array.size != frames * width:
            raise UserError(
                f"{folder.name}/{file.name} has {array.size} values, not {width} for each of {frames} frames"
            )
        arrays[name] = array.reshape(frames, width)
    return arrays
