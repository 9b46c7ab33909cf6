"""Lay a frame out for native code: as a row of neighbours for each atom, in which images are atoms too."""

from dataclasses import dataclass

import numpy as np
from ase import Atoms

from mlip.graph.slots import neighbor_counts, number_edges


@dataclass(frozen=True)
class NeighborRows:
    """Holds some atoms, and after them further atoms or images that are only their neighbours, in contiguous arrays."""

    positions: np.ndarray  # [all, 3], float64
    numbers: np.ndarray  # [all], atomic numbers
    targets: np.ndarray  # [all], int32: the row of the results that takes its force. An atom's is its own
    neighbors: np.ndarray  # [atoms, slots], int32; a row ends with `all`, where it is not full
    results: np.ndarray  # [targets, 4 or 13], float64: zeros, to which energy, force and perhaps virial are added


class Images:
    """Finds the periodic images that a half neighbour list needs, and lays a structure out with them."""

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

    def rows(self, atoms: Atoms, columns: int) -> NeighborRows:
        positions = atoms.positions.take(self._targets, 0)
        positions[len(atoms) :] += self._shifts @ atoms.cell.array
        numbers, results = atoms.numbers.take(self._targets), np.zeros((len(atoms), columns))
        return NeighborRows(positions, numbers, self._targets, self._neighbors, results)
