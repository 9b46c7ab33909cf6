"""A periodic structure as `Rows`: its atoms, and those of their images that are someone's neighbours."""

from collections.abc import Sequence

import numpy as np
from ase import Atoms

from mlip.graph.slots import neighbor_counts, number_edges
from mlip.inference.native.kernel import Rows


class Images:
    """From a half neighbour list, for as long as that stands."""

    def __init__(self, atoms: int, edge_index: np.ndarray, shifts: np.ndarray) -> None:
        centers, others = edge_index.ravel(), edge_index[::-1].astype(np.int32).ravel()
        (crossing,) = np.nonzero(shifts[:, 0] | shifts[:, 1] | shifts[:, 2])
        edges, moves = np.concatenate([crossing, crossing + len(shifts)]), shifts[crossing]
        moves = np.concatenate([moves, -moves])
        # An image is an atom and a shift. Each gets one number, so that the distinct ones are quickly found.
        reach = np.abs(moves).max(0, initial=0)
        cells = np.unique(np.ravel_multi_index((moves + reach).T, 2 * reach + 1), return_inverse=True)[1]
        _, firsts, places = np.unique(cells * atoms + others[edges], return_index=True, return_inverse=True)
        self._targets = np.concatenate([np.arange(atoms), others[edges[firsts]]], dtype=np.int32)
        self._shifts = moves[firsts].astype(float)
        others[edges] = atoms + places
        counts = neighbor_counts(edge_index, atoms)
        self._neighbors = np.full((atoms, max(counts.max(), 1)), len(self._targets), np.int32)
        self._neighbors[centers, number_edges(centers, counts)] = others

    def rows(self, atoms: Atoms, elements: Sequence[int]) -> Rows:
        positions = atoms.positions.take(self._targets, 0)
        positions[len(atoms) :] += self._shifts @ atoms.cell.array
        kinds = np.searchsorted(elements, atoms.numbers).astype(np.int32).take(self._targets)
        return Rows(positions, kinds, self._targets, self._neighbors)
