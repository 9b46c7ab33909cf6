"""Turn ASE's structures into systems, and an engine's results into ASE's, unless they are not finite."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from ase import Atoms

from mlip.core.conditions import State
from mlip.core.errors import UserError
from mlip.core.outputs import TO_VOIGT
from mlip.graph.batch import Batch, join_structures
from mlip.graph.neighbors import SKIN, SkinList, search_pairs
from mlip.inference.engine import Capabilities, OwnedAtoms, PlainFrames, SimulationFrame

NEAR = 0.01  # Å: atoms this close are taken for the cause


class NeighborLists:
    """Keeps the neighbour lists of a structure that moves, from one step to the next."""

    def __init__(self, capabilities: Capabilities) -> None:
        self.capabilities, self.thin = capabilities, SkinList(capabilities.reach.cutoff)
        # In native code, a pair beyond the cutoff costs so little that a thicker skin pays.
        self.thick = SkinList(capabilities.reach.cutoff, 2 * SKIN)


class Structure(SimulationFrame):
    def __init__(self, atoms: Atoms, lists: NeighborLists, head: int, state: State, volume: float) -> None:
        super().__init__(head, state, volume)
        self._atoms, self._lists, self._geometry = atoms, lists, (atoms.positions, atoms.cell.array, atoms.pbc)

    @functools.cached_property
    def batch(self) -> Batch:  # type: ignore[override]
        batch = join_structures([self._atoms], [self._lists.thin.pairs(*self._geometry)])
        batch.volume[0] = self.volume
        return self._lists.capabilities.conditioned(batch, self.head, [self.state])

    def plain(self) -> PlainFrames:
        atoms, pairs = self._atoms, self._lists.thick.listed(*self._geometry)
        of_frame = np.array([len(atoms)]), atoms.cell.array[None], np.array([self.volume])
        of_atoms = atoms.numbers, atoms.positions, np.zeros(len(atoms), np.int64)
        return PlainFrames([(self.head, self.state)], *of_atoms, *of_frame, *pairs)

    def owned_atoms(self, forces: np.ndarray) -> OwnedAtoms:
        return OwnedAtoms(self._atoms.numbers, forces, np.zeros(len(forces), int), np.array([self.head]))


def as_ase_results(found: dict[str, Any], volume: float) -> dict[str, Any]:
    """Return one frame's results with ASE's `free_energy`, and with `stresses` in place of any `virials`."""
    virials = found.pop("virials", None)
    stresses = {"stresses": virials.reshape(-1, 9) @ TO_VOIGT / volume} if volume and virials is not None else {}
    return stresses | found | {"free_energy": found["energy"]}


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
