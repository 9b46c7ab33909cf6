"""Finding the selected frames among results that were computed elsewhere.

A DFT code drops `info`, and may sort, wrap, shift or turn the atoms, or put a molecule in a box. So frames are known
by their atoms' surroundings, and each result is trained on with the geometry that it came with.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

import numpy as np
from ase import Atoms
from ase.constraints import FixAtoms
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from mlip.config.schema import OFF, DataConfig
from mlip.data.cache.frames import Frames
from mlip.data.dataset import load_sets
from mlip.data.neighbors import search_pairs
from mlip.errors import UserError
from mlip.learning.structures import labelled_structure
from mlip.quantities import ENERGY, FORCES

REACH = 4.0  # Å, of an atom's surroundings
TOLERANCE = 2e-3  # of their features: positions with four decimals pass, and a move of 0.02 Å does not

# What selects or weighs the user's first frames has no bearing on these.
_FOR_RESULTS = {
    **dict.fromkeys(("head", "head_weights", "config_type_weights")),
    "head_by": OFF,
    "drop_outliers": "false",
    "mask_fixed_atoms": False,
    "skip_invalid": True,  # a run that crashed is one missing label
}


@dataclasses.dataclass(frozen=True)
class _ResultsConfig(DataConfig):
    keys_must_occur: ClassVar[bool] = False


def find_returned(folder: Path, wanted: Mapping[int, Atoms], config: DataConfig, cutoff: float) -> dict[int, Atoms]:
    """The labelled frames under `folder` that are among the `wanted`, by their index there.

    They are read as the user's first frames were, by `config`. Where that finds none, keys and units are detected.
    """
    own = dataclasses.asdict(config) | _FOR_RESULTS | {"path": str(folder)}
    plain = _FOR_RESULTS | {"path": str(folder), "cache_dir": config.cache_dir}
    as_first, detected = _ResultsConfig(**own), _ResultsConfig(**plain)  # type: ignore[arg-type]
    try:
        found = _matched(list(load_sets(as_first, cutoff).values()), wanted)
        if not found and _reading(as_first) != _reading(detected):
            found = _matched(list(load_sets(detected, cutoff).values()), wanted)
    except UserError as error:
        raise UserError(f"among the results in {folder}: {error}") from error
    return found


def _reading(config: DataConfig) -> dict[str, str | None]:
    return {name: value for name, value in vars(config).items() if name.endswith(("_key", "_unit"))}


def _matched(sets: list[Frames], wanted: Mapping[int, Atoms]) -> dict[int, Atoms]:
    by_formula = defaultdict(list)
    for index, atoms in wanted.items():
        by_formula[atoms.get_chemical_formula()].append((index, _ranked(atoms)))
    best: dict[int, tuple[float, Frames, int]] = {}
    for frames in sets:
        for place in np.flatnonzero(frames.has(ENERGY.name) & frames.has(FORCES.name)).tolist():
            atoms = frames.atoms(place)
            if alike := by_formula.get(atoms.get_chemical_formula()):
                ranked = _ranked(atoms)
                gap, index = min((float(np.abs(ranked - other).max()), index) for index, other in alike)
                if gap < (best[index][0] if index in best else TOLERANCE):
                    best[index] = gap, frames, place
    results = {index: labelled_structure(frames, place) for index, (_, frames, place) in best.items()}
    return {index: _adopted(results[index], wanted[index]) for index in sorted(results)}


def _adopted(result: Atoms, selected: Atoms) -> Atoms:
    """With the `info` and the fixed atoms of the frame that it answers."""
    result.info = dict(selected.info)
    result.set_constraint()
    if selected.constraints:
        _, places = linear_sum_assignment(cdist(_surroundings(selected), _surroundings(result)))
        result.set_constraint(FixAtoms(np.sort(places[selected.constraints[0].index])))
    return result


def _ranked(atoms: Atoms) -> np.ndarray:
    """The same in any order of the atoms."""
    return np.sort(_surroundings(atoms), axis=0)


def _surroundings(atoms: Atoms) -> np.ndarray:
    """[atoms, 3]: the element, and two smooth counts of the neighbours, of which one tells their elements apart."""
    pairs, _, distances = search_pairs(atoms.positions, atoms.cell.array, atoms.pbc, REACH)
    centers, neighbors = np.concatenate([pairs, pairs[:, ::-1]]).T
    nearness = np.tile(1 - distances / REACH, 2)
    weights = nearness, nearness**2 * atoms.numbers[neighbors] / atoms.numbers.max()
    return np.stack([atoms.numbers, *(np.bincount(centers, one, len(atoms)) for one in weights)], axis=1)
