"""Keep a neighbour list for many steps of dynamics."""

import numpy as np

from mlip.graph.neighbors import neighbor_pairs

SKIN = 0.5  # Å


class SkinList:
    """Searches out to `cutoff + skin`, and again only when a pair from beyond that could be within the cutoff."""

    def __init__(self, cutoff: float, skin: float = SKIN) -> None:
        self.cutoff, self.skin = cutoff, skin
        self.searches = 0

    def pairs(self, positions: np.ndarray, cell: np.ndarray, pbc: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the pairs that `neighbor_pairs` finds within the cutoff, in some order."""
        first, second = self.listed(positions, cell, pbc)[0]
        vectors = positions.take(second, 0) - positions.take(first, 0) + self._shifts.astype(float) @ cell
        within = np.flatnonzero(np.einsum("ij,ij->i", vectors, vectors) < self.cutoff**2)
        return self._edge_index.take(within, 1), self._shifts.take(within, 0)

    def listed(self, positions: np.ndarray, cell: np.ndarray, pbc: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the pairs within the cutoff and some more, which stay the same until `searches` rises."""
        if not (self.searches and self._is_complete(positions, cell, pbc)):
            self._edge_index, self._shifts = neighbor_pairs(positions, cell, pbc, self.cutoff + self.skin)
            self._searched = positions.copy(), cell.copy(), pbc.copy()
            self.searches += 1
        return self._edge_index, self._shifts

    def _is_complete(self, positions: np.ndarray, cell: np.ndarray, pbc: np.ndarray) -> bool:
        """Return whether no unlisted pair can be within the cutoff, after the cell's strain and the atoms' moves."""
        old_positions, old_cell, old_pbc = self._searched
        if len(positions) != len(old_positions) or (pbc != old_pbc).any() or not np.isfinite(cell).all():
            return False
        nearest_unlisted = self.cutoff + self.skin
        if (change := (cell - old_cell)[pbc]).any():
            deformation = np.eye(3) + np.linalg.pinv(old_cell[pbc]) @ change
            nearest_unlisted *= np.linalg.norm(deformation, -2)  # the smallest singular value
            old_positions = old_positions @ deformation
        moves = positions - old_positions
        moved = np.sqrt(np.einsum("ij,ij->i", moves, moves).max(initial=0.0))
        return bool(nearest_unlisted - 2 * moved >= self.cutoff)
