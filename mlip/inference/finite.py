"""Keep results that are not finite from reaching a program."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from ase import Atoms

from mlip.core.errors import UserError
from mlip.graph.neighbors import search_pairs

NEAR = 0.01  # Å: atoms this close are taken for the cause


class NotFinite(UserError):
    pass


def check_finite(results: Mapping[str, Any] | np.ndarray, atoms: Atoms, place: str) -> None:
    """Refuse results that hold NaN or infinity, and say whether the structure or the model is at fault."""
    if all(np.isfinite(values).all() for values in (results.values() if isinstance(results, Mapping) else [results])):
        return
    pairs, _, distances = search_pairs(atoms.positions, atoms.cell.array, atoms.pbc, 1.0)
    if distances.min(initial=NEAR) < NEAR:
        first, second = sorted(pairs[distances.argmin()])
        raise NotFinite(f"{place}: atoms {first} and {second} coincide; move or remove one")
    raise NotFinite(f"the model's results for {place} are not finite; try dtype='float64', or another model")
