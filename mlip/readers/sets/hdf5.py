"""Read the HDF5 files of ANI and SPICE, in which a group holds the conformations of one molecule, or of one size."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mlip.core.errors import UserError
from mlip.graph.neighbors import MAX_ATOMS
from mlip.readers.limits import check_expansion, uncompressed
from mlip.readers.lines import element_of
from mlip.readers.raw import Format, NoFrame, RawFrame, Steps

Datasets = dict[str, Any]  # one group's, by name

_INSTALL = "reading HDF5 needs the hdf5 extra: pip install h5py"
_OF_A_DFT_RUN = re.compile(r"(vaspout|vaspwave|charge-density|wfc\w*)\.h(df)?5", re.IGNORECASE)
# Other layouts give these names to positions, and to labels in the same group.
_NAMES_OF_FRAMES = (
    re.compile(r"pos(itions?)?|coord(s|inates)?|(at)?xyz|geometry|conformations|r", re.IGNORECASE),
    re.compile(r"(.+\.|dft_|ref_)?(total_)?(energy|energies|forces?|gradients?)|totfor|[ef]", re.IGNORECASE),
)
_DAMAGE = (OSError, KeyError, RuntimeError, ValueError, TypeError)  # h5py's words for the library's errors
_BLOCK = 100_000  # atoms that are read at a time

_SPICE_POSITIONS, _SPICE_ENERGY, _SPICE_GRADIENT = "conformations", "dft_total_energy", "dft_total_gradient"
_ANI_ENERGY = re.compile(r"(.+\.)energ(?:y|ies)|energies")  # the level of theory leads, if the file has several
_ANI_1X_ENERGY = "wb97x_dz.energy"  # the one level that all of its frames have
_HIGH_ENERGY = "energiesHE"
_STATE = ("charge", "total_charge", "multiplicity", "spin")
_UNITS = {"hartree": "Hartree", "ev": "eV", "bohr": "Bohr", "angstrom": "Angstrom"}
_UNLIKE_THE_OTHERS = NoFrame("whole groups, which lack elements or energies, or have a cell; convert them to XYZ")
_SET_APART = NoFrame(f"ANI-1 sets them apart for their high energy; data.energy_key={_HIGH_ENERGY} reads these alone")


@dataclass(frozen=True)
class _Keys:
    """These name the datasets that are read from each group."""

    positions: str
    energy: str
    forces: str
    others: tuple[str, ...]


def why_not_frames(path: Path) -> tuple[str, bool] | None:
    if _OF_A_DFT_RUN.match(path.name):
        return "not a data format", False
    may_be_frames = False
    try:
        with uncompressed(str(path)) as plain, _open(plain) as file:
            for _, datasets in _groups(file):
                if _is_molecule(datasets):
                    return None
                may_be_frames |= all(any(map(names.fullmatch, datasets)) for names in _NAMES_OF_FRAMES)
    except UserError as error:
        return str(error), True
    return "HDF5, but not laid out as ANI or SPICE; if it holds frames, convert it to extended XYZ", may_be_frames


def read_hdf5(
    path: str, energy_key: str | None, forces_key: str | None, dipole_key: str | None, charges_key: str | None
) -> Steps:
    """Yield the frames. ANI is in Hartree and Å, and SPICE in Hartree and Bohr, unless `units` attributes differ."""
    keys_of_layout: dict[bool, _Keys] = {}
    claimed = set_apart = 0
    with _open(path) as file:
        for name, datasets in _groups(file):
            if not _is_molecule(datasets):
                if datasets.keys() & {"coordinates", _SPICE_POSITIONS}:
                    yield _UNLIKE_THE_OTHERS
                continue
            if (is_spice := _SPICE_POSITIONS in datasets) not in keys_of_layout:
                keys_of_layout[is_spice] = _choose(datasets, energy_key, forces_key, (dipole_key, charges_key))
            keys = keys_of_layout[is_spice]
            claimed += sum(map(_claimed_bytes, datasets.values()))
            check_expansion(claimed, os.path.getsize(path))
            yield from _frames(name, datasets, keys)
            if _HIGH_ENERGY in datasets and keys.energy != _HIGH_ENERGY:
                set_apart += datasets[_HIGH_ENERGY].size
    if not keys_of_layout:
        raise UserError("it has no group of coordinates, elements and energies as in ANI or SPICE; convert it to XYZ")
    yield from (_SET_APART for _ in range(set_apart))


@contextlib.contextmanager
def _open(path: str) -> Iterator[Any]:
    try:
        import h5py
    except ImportError:
        raise UserError(_INSTALL) from None
    try:
        with h5py.File(path, "r", locking=False) as file:  # many cluster file systems have no locks
            yield file
    except _DAMAGE as error:
        raise UserError(f"not readable as HDF5 ({error}); check that the file is whole") from None


def _groups(file: Any) -> Iterator[tuple[str, Datasets]]:
    """Yield each group once, with only what the file itself holds: links and datasets can point to any other file."""
    import h5py

    waiting, seen = ["/"], {h5py.h5o.get_info(file.id).addr}
    while waiting:
        group = file[path := waiting.pop()]
        datasets, inner = {}, []
        for name in group:
            if not isinstance(group.get(name, getlink=True), h5py.HardLink):
                continue
            member = group[name]
            if isinstance(member, h5py.Dataset) and not (member.external or member.is_virtual or member.shape is None):
                datasets[name] = member
            elif isinstance(member, h5py.Group) and (address := h5py.h5o.get_info(member.id).addr) not in seen:
                seen.add(address)
                inner.append(f"{path}{name}/")
        yield path.strip("/"), datasets
        waiting += reversed(inner)


def _is_molecule(datasets: Datasets) -> bool:
    """Return whether a group is a molecule of ANI or SPICE. Sets of crystals borrow ANI's layout, but not its units."""
    if not datasets.keys() & {"species", "atomic_numbers"} or datasets.keys() & {"cell", "cells", "lattice", "box"}:
        return False
    if _SPICE_POSITIONS in datasets:
        return bool(datasets.keys() & {_SPICE_ENERGY, "formation_energy"})
    return "coordinates" in datasets and any(map(_ANI_ENERGY.fullmatch, datasets))


def _claimed_bytes(dataset: Any) -> int:
    """Return the memory that reading takes. Unwritten values take no room on disk, and a chunk may exceed its data."""
    return max(dataset.size, math.prod(dataset.chunks or ())) * dataset.dtype.itemsize


def _choose(datasets: Datasets, energy: str | None, forces: str | None, others: tuple[str | None, ...]) -> _Keys:
    """Choose one level of theory for the whole file. Naming the energy or the forces of a level brings the other."""
    named = tuple(key for key in others if key)
    if _SPICE_POSITIONS in datasets:
        default = _SPICE_ENERGY if _SPICE_ENERGY in datasets else "formation_energy"
        return _Keys(_SPICE_POSITIONS, energy or default, forces or _SPICE_GRADIENT, named)
    if energy == _HIGH_ENERGY:
        return _Keys("coordinatesHE", energy, "forcesHE", named)
    forces_of = {key: f"{level[1] or ''}forces" for key in datasets if (level := _ANI_ENERGY.fullmatch(key))}
    if not energy:
        energy = max(
            forces_of,
            key=lambda key: (forces_of[key] == forces, key in ("energies", _ANI_1X_ENERGY), forces_of[key] in datasets),
        )
    elif energy not in datasets:
        raise UserError(f"data.energy_key={energy} is not among its energies; name one of {', '.join(forces_of)}")
    return _Keys("coordinates", energy, forces or forces_of.get(energy, ""), named)


def _frames(name: str, datasets: Datasets, keys: _Keys) -> Steps:
    if keys.positions not in datasets or not datasets[keys.positions].size:  # SPICE has filtered some groups empty
        return
    count, atoms = _check_shapes(name, datasets, keys)
    species = datasets["atomic_numbers" if "atomic_numbers" in datasets else "species"]
    units, common = _units(name, datasets, keys), _common_info(name, datasets)
    state = [key for key in _STATE if key in datasets and datasets[key].shape == (count,)]
    wanted = [key for key in (keys.positions, keys.energy, keys.forces, *keys.others, *state) if key in datasets]
    no_energy = NoFrame(f"they have no {keys.energy}; data.energy_key picks another level of theory")
    for start in range(0, count, step := max(1, _BLOCK // atoms)):
        rows = slice(start, start + step)
        block = {key: np.asarray(datasets[key][rows], float) for key in wanted}
        elements = _numbers(species[rows] if species.ndim == 2 else species[()])
        numbers = np.broadcast_to(elements, block[keys.positions].shape[:2])
        for index in range(len(numbers)):
            values = {key: array[index] for key, array in block.items()}
            has_energy = not np.isnan(values.get(keys.energy, np.nan)).all()
            yield _frame(numbers[index], values, keys, common, units) if has_energy else no_energy


def _frame(
    numbers: np.ndarray, values: dict[str, np.ndarray], keys: _Keys, common: dict[str, Any], units: tuple[str, str]
) -> RawFrame:
    positions = values.pop(keys.positions)
    known = {key: value for key, value in values.items() if not np.isnan(value).all()}  # NaN: not computed
    known = {key: -value if "gradient" in key else value for key, value in known.items()}
    info = common | {key: value for key, value in known.items() if key != keys.forces and value.size in (1, 3)}
    arrays = {key: value for key, value in known.items() if value.shape[:1] == numbers.shape and key != keys.energy}
    label_keys = {"energy": keys.energy, "forces": keys.forces}
    return RawFrame(numbers, positions, np.zeros((3, 3)), np.zeros(3, bool), info, arrays, units, label_keys)


def _check_shapes(name: str, datasets: Datasets, keys: _Keys) -> tuple[int, int]:
    """Check the datasets' shapes, and return the numbers of conformations and atoms."""
    shape = datasets[keys.positions].shape
    if len(shape) != 3 or shape[2] != 3 or shape[1] > MAX_ATOMS:
        raise UserError(f"{name}/{keys.positions} has the shape {shape}, not conformations × atoms × 3")
    count, atoms, _ = shape
    allowed = {keys.energy: [(count,), (count, 1)], keys.forces: [shape]}
    allowed |= {key: [(atoms,), (count, atoms)] for key in ("species", "atomic_numbers")}
    allowed |= {key: [(count, 3), (count, atoms), (count, atoms, 1)] for key in keys.others}
    for key, shapes in allowed.items():
        if key in datasets and datasets[key].shape not in shapes:
            raise UserError(
                f"{name}/{key} has the shape {datasets[key].shape}, which does not fit {count} conformations of "
                f"{atoms} atoms; check that the file is whole"
            )
    return count, atoms


def _numbers(species: np.ndarray) -> np.ndarray:
    """Return the atomic numbers of species that are given as numbers or as symbols."""
    if species.dtype.kind in "iuf":
        return species.astype(int)
    symbols, places = np.unique(species, return_inverse=True)
    return np.array([element_of(_text(symbol)) for symbol in symbols])[places].reshape(species.shape)


def _units(name: str, datasets: Datasets, keys: _Keys) -> tuple[str, str]:
    def stated(key: str, default: str) -> str:
        return _text(datasets[key].attrs.get("units", default)).lower() if key in datasets else default

    energy = stated(keys.energy, "hartree")
    length = stated(keys.positions, "bohr" if keys.positions == _SPICE_POSITIONS else "angstrom")
    force = stated(keys.forces, f"{energy}/{length}")
    if energy not in ("hartree", "ev") or length not in ("bohr", "angstrom") or force != f"{energy}/{length}":
        raise UserError(f"{name} is in {energy}, {length} and {force}, unlike ANI or SPICE; convert it to extended XYZ")
    return _UNITS[energy], _UNITS[length]


def _common_info(name: str, datasets: Datasets) -> dict[str, Any]:
    info: dict[str, Any] = {"group": name}
    for key in ("subset", "smiles"):
        if key in datasets and datasets[key].size == 1:
            info[key] = _text(np.ravel(datasets[key][()])[0])
    if "smiles" in info and _SPICE_POSITIONS in datasets and not datasets.keys() & {"charge", "total_charge"}:
        info["charge"] = _formal_charge(info["smiles"])
    return info


def _formal_charge(smiles: str) -> int:
    """Sum the charges of atoms such as [O-:3], [Mg+2:1] and [Ca++]. SPICE states the total charge nowhere else."""
    charges = re.findall(r"(\++|-+)(\d{0,2})(?::\d+)?\]", smiles)
    return sum((1 if signs[0] == "+" else -1) * int(digits or len(signs)) for signs, digits in charges)


def _text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


FORMAT = Format(
    "hdf5",
    "the HDF5 of ANI and SPICE",
    read_hdf5,
    names=r".+\.(h5|hdf5)",
    content=("", "\\A\ufffdHDF\n\x1a\n"),  # the signature, read as text
    objection=why_not_frames,
    needs_plain_file=True,
    has_own_units=True,
    settings=("energy_key", "forces_key", "dipole_key", "charges_key"),
)
