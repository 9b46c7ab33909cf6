"""Give each edge a slot at its atom. The host does this, so that a GPU never has to tell it a count."""

import numpy as np


def neighbor_counts(edge_index: np.ndarray, atoms: int = 0) -> np.ndarray:
    """[atoms], from a half neighbour list."""
    return np.bincount(edge_index.ravel(), minlength=atoms)


def most_neighbors(edge_index: np.ndarray) -> int:
    """How many the most crowded atom has."""
    return int(neighbor_counts(edge_index).max(initial=0))


def slot_tables(edge_index: np.ndarray, atoms: int, slots: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """`Batch.slots` and `Batch.pairs`. Every atom gets as many slots as the most crowded one, and at least `slots`."""
    centers, counts, pairs = edge_index.ravel(), neighbor_counts(edge_index, atoms), edge_index.shape[1]
    slots = max(slots, counts.max(initial=0))
    order = np.argsort(centers.astype(np.min_scalar_type(atoms)), kind="stable")  # short integers sort faster
    slot_of_edge = np.empty_like(centers)
    slot_of_edge[order] = np.arange(len(centers)) - (counts.cumsum() - counts).repeat(counts)

    table = np.zeros((atoms, slots, 4), np.int64)
    table[..., 0], table[..., 1] = np.arange(atoms)[:, None], np.arange(slots)  # an unused slot is its own other end
    ends = np.roll(centers, pairs), np.roll(slot_of_edge, pairs)
    table[centers, slot_of_edge] = np.stack([*ends, np.tile(np.arange(pairs), 2), np.repeat([1, -1], pairs)], 1)
    return table, np.stack([*edge_index, slot_of_edge[:pairs]], 1)
