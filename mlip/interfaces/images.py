"""A periodic structure as `Rows`: its atoms, and those of their images that are someone's neighbours."""

from collections.abc import Sequence

import numpy as np
import torch
from ase import Atoms

from mlip.data.slots import neighbor_counts, number_edges
from mlip.models.tabulated import FAR, Rows


class Images:
    """From a half neighbour list, for as long as that stands."""

    def __init__(self, atoms: int, edge_index: np.ndarray, shifts: np.ndarray, device: torch.device) -> None:
        centers, others = edge_index.ravel(), edge_index[::-1].astype(np.int32).ravel()
        (crossing,) = np.nonzero(shifts[:, 0] | shifts[:, 1] | shifts[:, 2])
        edges, moves = np.concatenate([crossing, crossing + len(shifts)]), shifts[crossing]
        moves = np.concatenate([moves, -moves])
        # An image is an atom and a shift. Each gets one number, so that the distinct ones are quickly found.
        reach = np.abs(moves).max(0, initial=0)
        cells = np.unique(np.ravel_multi_index((moves + reach).T, 2 * reach + 1), return_inverse=True)[1]
        _, firsts, places = np.unique(cells * atoms + others[edges], return_index=True, return_inverse=True)
        self._atoms, self._sources, self._shifts = atoms, others[edges[firsts]], moves[firsts].astype(float)
        others[edges] = atoms + places
        counts = neighbor_counts(edge_index, atoms)
        neighbors = np.full((atoms, max(counts.max(), 1)), atoms + len(firsts), np.int32)
        neighbors[centers, number_edges(centers, counts)] = others
        self._neighbors = torch.from_numpy(neighbors).to(device)
        self._owners = torch.from_numpy(self._sources).long().to(device)

    def rows(self, atoms: Atoms, elements: Sequence[int]) -> Rows:
        images = atoms.positions[self._sources] + self._shifts @ atoms.cell.array
        kinds = np.searchsorted(elements, atoms.numbers).astype(np.int32)
        arrays = (
            np.concatenate([atoms.positions, images, [[FAR] * 3]]),
            np.concatenate([kinds, kinds[self._sources], kinds[:1]]),
        )
        positions, all_kinds = (torch.from_numpy(array).to(self._neighbors.device) for array in arrays)
        return Rows(positions, all_kinds, self._neighbors)

    def folded(self, values: torch.Tensor) -> np.ndarray:
        """From [components, all + 1] to [atoms, components]: each atom's value, and those of its images."""
        own, of_images = values[:, : self._atoms], values[:, self._atoms : -1]
        return own.scatter_add(1, self._owners.expand_as(of_images), of_images).T.double().contiguous().cpu().numpy()
