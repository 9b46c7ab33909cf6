"""Turn ASE's structures into systems, and an engine's results into ASE's."""

import functools
from typing import Any

import numpy as np
from ase import Atoms

from mlip.core.conditions import State
from mlip.core.quantities import in_voigt_order
from mlip.graph.batch import Batch, join_structures
from mlip.graph.neighbors import SKIN, SkinList
from mlip.graph.rows import Images, NeighborRows
from mlip.inference.engine import Capabilities, OwnedAtoms, SimulationFrame


class NeighborLists:
    """Keeps the neighbour lists of a structure that moves, from one step to the next."""

    def __init__(self, capabilities: Capabilities) -> None:
        self.capabilities, self.thin = capabilities, SkinList(capabilities.reach.cutoff)
        # In native code, a pair beyond the cutoff costs so little that a thicker skin pays.
        self.thick = SkinList(capabilities.reach.cutoff, 2 * SKIN)
        self.images: tuple[int, Images] | None = None  # and the search that they are from


class Structure(SimulationFrame):
    def __init__(self, atoms: Atoms, lists: NeighborLists, head: int, state: State, volume: float) -> None:
        super().__init__(tuple(np.unique(atoms.numbers).tolist()), len(atoms), head, state, volume)
        self._atoms, self._lists, self._geometry = atoms, lists, (atoms.positions, atoms.cell.array, atoms.pbc)

    @functools.cached_property
    def batch(self) -> Batch:  # type: ignore[override]
        batch = join_structures([self._atoms], [self._lists.thin.pairs(*self._geometry)])
        batch.volume[0] = self.volume
        return self._lists.capabilities.conditioned(batch, self.head, [self.state])

    def rows(self, columns: int) -> NeighborRows:
        lists, pairs = self._lists, self._lists.thick.listed(*self._geometry)
        if not lists.images or lists.images[0] != lists.thick.searches:
            lists.images = lists.thick.searches, Images(self.size, *pairs)
        return lists.images[1].rows(self._atoms, columns)

    def owned_atoms(self, forces: np.ndarray) -> OwnedAtoms:
        return OwnedAtoms(self._atoms.numbers, forces, np.zeros(self.size, int), np.array([self.head]))


def as_ase_results(found: dict[str, Any], volume: float) -> dict[str, Any]:
    """Return one frame's results with ASE's `free_energy`, and with `stresses` in place of any `virials`."""
    virials = found.pop("virials", None)
    stresses = {"stresses": in_voigt_order(virials.reshape(-1, 9)) / volume} if volume and virials is not None else {}
    return stresses | found | {"free_energy": found["energy"]}
