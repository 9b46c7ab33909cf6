"""Results that are not finite do not reach a program in silence."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
from ase import Atoms

from mlip.data.neighbors import search_pairs
from mlip.errors import UserError

log = logging.getLogger(__name__)

NEAR = 0.01  # Å: atoms this close are taken for the cause


class CoincidentAtoms(UserError):
    pass


def check_finite(results: Mapping[str, Any] | np.ndarray, atoms: Atoms, place: str) -> None:
    """An error where the structure is at fault, and a warning where the model is."""
    if all(np.isfinite(values).all() for values in (results.values() if isinstance(results, Mapping) else [results])):
        return
    pairs, _, distances = search_pairs(atoms.positions, atoms.cell.array, atoms.pbc, 1.0)
    if distances.min(initial=NEAR) < NEAR:
        first, second = sorted(pairs[distances.argmin()])
        raise CoincidentAtoms(f"{place}: atoms {first} and {second} coincide; move or remove one")
    log.warning("the model's results for %s are not finite; try dtype='float64', or another model", place)
