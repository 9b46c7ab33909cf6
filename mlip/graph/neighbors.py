"""Build half neighbour lists for any periodicity, within limits that keep them from exploding."""

import functools
import importlib
import math
import sys
import threading
from itertools import compress
from typing import Any

import numpy as np

from mlip.core.errors import UserError
from mlip.system.memory import explained

MAX_ATOMS = 1_000_000  # in one frame
MAX_NEIGHBORS = 5_000  # of one atom
MAX_COORDINATE = 1e6  # Å
MIN_CELL_HEIGHT = 0.2  # Å, between opposite faces of the reduced cell
SKIN = 0.5  # Å


def neighbor_pairs(
    positions: np.ndarray, cell: np.ndarray, pbc: np.ndarray, cutoff: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return each pair within `cutoff` once, self-images included: `edge_index` [2, pairs] and `shifts` [pairs, 3].

    The pair's vector is `positions[edge_index[1]] - positions[edge_index[0]] + shifts @ cell`. Both are int64.
    """
    pairs, shifts, _ = search_pairs(positions, cell, pbc, cutoff)
    return np.ascontiguousarray(pairs.T), shifts.astype(np.int64, copy=False)


def search_pairs(
    positions: np.ndarray, cell: np.ndarray, pbc: np.ndarray, cutoff: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `pairs` [pairs, 2], `shifts` [pairs, 3] and `distances` [pairs], or refuse a frame beyond the limits."""
    positions, cell = np.asarray(positions, np.float64), np.asarray(cell, np.float64)
    pbc = np.asarray(pbc, bool)
    _check_coordinates(positions, cell)
    if len(positions) == 0:
        return np.zeros((0, 2), np.int64), np.zeros((0, 3), np.int32), np.zeros(0)

    box, to_cell = _search_box(cell, pbc, cutoff)
    heights = _shape(box)[1]
    # A cube of side 1.6 has the volume of a unit sphere.
    images = math.prod(max(1.0, 1.6 * cutoff / height) for height in compress(heights, pbc))
    if len(positions) * images > MAX_NEIGHBORS:
        fractions = positions @ np.linalg.inv(box)
        bins = np.floor(np.where(pbc, fractions % 1.0, fractions) * heights / cutoff)
        _check_neighbors(np.unique(bins, axis=0, return_counts=True)[1].max() * images, cutoff)

    pairs, shifts, distances = _search(positions, box, pbc, cutoff)
    if 2 * len(pairs) > MAX_NEIGHBORS:
        _check_neighbors(np.bincount(pairs.ravel()).max(), cutoff)
    return pairs, shifts if to_cell is None else shifts @ to_cell, distances


def periodic_volume(cell: np.ndarray, pbc: np.ndarray) -> float:
    """Return the volume that a stress refers to, in Å³: zero for a molecule, or a slab or wire with no full cell."""
    volume = _shape(cell)[0] if any(pbc) else 0.0
    return volume if volume > 1e-9 else 0.0


def import_vesin_alone() -> None:
    """Import vesin without torch, which it would import if it could, at a cost of seconds and 200 MB."""
    if "torch" not in sys.modules:
        sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            importlib.import_module("vesin")
        finally:
            del sys.modules["torch"]


def _check_coordinates(positions: np.ndarray, cell: np.ndarray) -> None:
    if len(positions) > MAX_ATOMS:
        raise UserError(f"{len(positions):,} atoms are beyond the limit of {MAX_ATOMS:,} in a frame")
    if not np.abs(positions).max(initial=0.0) <= MAX_COORDINATE:
        atom = int(np.argmin((np.abs(positions) <= MAX_COORDINATE).all(axis=1)))
        cause = f"beyond the limit of {MAX_COORDINATE:,.0f} Å" if np.isfinite(positions[atom]).all() else "NaN or inf"
        raise UserError(f"the position of atom {atom} is {cause}")
    if not np.abs(cell).max() <= MAX_COORDINATE:
        raise UserError(f"the cell holds NaN, inf or a length beyond the limit of {MAX_COORDINATE:,.0f} Å")


def _search_box(cell: np.ndarray, pbc: np.ndarray, cutoff: float) -> tuple[np.ndarray, np.ndarray | None]:
    """Return an invertible box with the cell's periodic lattice, and the matrix from its shifts to the cell's."""
    if not pbc.any():
        return np.eye(3), None
    box = cell
    if not pbc.all():  # the other vectors may be absent or anything at all
        box = cell.copy()
        box[~pbc] = np.linalg.svd(cell[pbc])[2][pbc.sum() :]
    volume, heights = _shape(box)
    if volume < 1e-9:
        raise UserError(
            f"the frame is periodic but its cell is missing or flat, under the limit of {MIN_CELL_HEIGHT} Å in height"
        )
    if min(compress(heights, pbc)) >= max(cutoff / 4, MIN_CELL_HEIGHT):
        return box, None

    from ase.geometry import minkowski_reduce  # a strongly sheared cell only looks thin

    reduced, to_cell = minkowski_reduce(box, pbc)
    box = np.array(reduced)
    height = min(compress(_shape(box)[1], pbc))
    if height < MIN_CELL_HEIGHT:
        raise UserError(f"the cell is {height:.2g} Å thin, under the limit of {MIN_CELL_HEIGHT} Å")
    return box, to_cell


def _shape(box: np.ndarray) -> tuple[float, list[float]]:
    """Return a box's volume and the distances between its opposite faces. Plain floats are fastest for so few."""
    a, b, c = box.tolist()
    faces = [
        (u[1] * v[2] - u[2] * v[1], u[2] * v[0] - u[0] * v[2], u[0] * v[1] - u[1] * v[0])
        for u, v in ((b, c), (c, a), (a, b))
    ]
    volume = abs(a[0] * faces[0][0] + a[1] * faces[0][1] + a[2] * faces[0][2])
    return volume, [volume and volume / math.hypot(*face) for face in faces]


def _search(positions: np.ndarray, box: np.ndarray, pbc: np.ndarray, cutoff: float) -> Any:
    def describe() -> str:
        place = f"in the search for pairs within {cutoff:g} Å in a frame of {len(positions):,} atoms"
        return f"{place}; use a smaller frame, a smaller model.cutoff, or more memory"

    searcher = _searcher(cutoff, threading.get_ident())
    with explained(describe):
        try:
            return searcher.compute(positions, box, pbc, quantities="PSd")
        except RuntimeError:
            # When vesin 0.7 cannot grow its buffers, it frees some and keeps their addresses. Another search, or its
            # destructor, would then crash the process.
            vars(searcher).pop("_neighbors", None)
            _searcher.cache_clear()
            raise


@functools.lru_cache(maxsize=4)
def _searcher(cutoff: float, thread: int) -> Any:
    """Return vesin's searcher. It is kept for its buffers, which is why each thread has its own."""
    from vesin import NeighborList  # late, for `import_vesin_alone`

    return NeighborList(cutoff=cutoff, full_list=False, n_threads=1)


def _check_neighbors(count: float, cutoff: float) -> None:
    if count > MAX_NEIGHBORS:
        raise UserError(
            f"an atom has about {count:,.0f} neighbours within {cutoff:g} Å, beyond the limit of {MAX_NEIGHBORS:,} "
            "(check the cell, the length unit and the cutoff)"
        )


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
        """Return the pairs within the cutoff and some more, as the very same arrays until the next search."""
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
