"""Turn ASE's structures into systems, and an engine's results into ASE's."""

import functools
from typing import Any

import numpy as np
from ase import Atoms

from mlip.core.conditions import State
from mlip.core.quantities import in_voigt_order
from mlip.graph.batch import Batch, join_structures
from mlip.graph.rows import Images, NeighborRows
from mlip.graph.skin import SKIN, SkinList
from mlip.inference.engine import Capabilities
from mlip.inference.system import OwnedAtoms, SimulationFrame


class NeighborLists:
    """Keeps the neighbour lists of a structure that moves, from one step to the next."""

    def __init__(self, capabilities: Capabilities) -> None:
        self.capabilities, self._thin = capabilities, SkinList(capabilities.reach.cutoff)
        # In native code, a pair beyond the cutoff costs so little that a thicker skin pays.
        self._thick = SkinList(capabilities.reach.cutoff, 2 * SKIN)
        self._images: tuple[int, Images] | None = None  # and the search that they are from

    def batch(self, atoms: Atoms) -> Batch:
        return join_structures([atoms], [self._thin.pairs(atoms.positions, atoms.cell.array, atoms.pbc)])

    def rows(self, atoms: Atoms, columns: int) -> NeighborRows:
        pairs = self._thick.listed(atoms.positions, atoms.cell.array, atoms.pbc)
        if not self._images or self._images[0] != self._thick.searches:
            self._images = self._thick.searches, Images(len(atoms), *pairs)
        return self._images[1].rows(atoms, columns)


class Structure(SimulationFrame):
    def __init__(self, atoms: Atoms, lists: NeighborLists, head: int, state: State, volume: float) -> None:
        super().__init__(tuple(np.unique(atoms.numbers).tolist()), len(atoms), head, state, volume)
        self._atoms, self._lists = atoms, lists

    @functools.cached_property
    def batch(self) -> Batch:  # type: ignore[override]
        batch = self._lists.batch(self._atoms)
        batch.volume[0] = self.volume
        return self._lists.capabilities.conditioned(batch, self.head, [self.state])

    def rows(self, columns: int) -> NeighborRows:
        return self._lists.rows(self._atoms, columns)

    def owned_atoms(self, forces: np.ndarray) -> OwnedAtoms:
        return OwnedAtoms(self._atoms.numbers, forces, np.zeros(self.size, int), np.array([self.head]))


def as_ase_results(found: dict[str, Any], virials: np.ndarray | None, volume: float) -> dict[str, Any]:
    """Return one frame's results with ASE's `free_energy`, and with the `stresses` that its `virials` amount to."""
    stresses = {"stresses": in_voigt_order(virials.reshape(-1, 9)) / volume} if volume and virials is not None else {}
    return stresses | found | {"free_energy": found["energy"]}
