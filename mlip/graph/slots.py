"""Give each edge a slot at its atom. The host does this, so that a GPU never has to tell it a count."""

import numpy as np


def neighbor_counts(edge_index: np.ndarray, atoms: int = 0) -> np.ndarray:
    """Return each atom's number of neighbours in a half neighbour list."""
    return np.bincount(edge_index.ravel(), minlength=atoms)


def most_neighbors(edge_index: np.ndarray) -> int:
    """Return how many neighbours the most crowded atom has."""
    return int(neighbor_counts(edge_index).max(initial=0))


def rows_needed(counts: np.ndarray, slots: int) -> np.ndarray:
    return -(-counts // slots)


def in_rows(edge_index: np.ndarray, slots: int) -> tuple[np.ndarray, np.ndarray]:
    """Share each atom's edges among rows of `slots`. Return the pairs as pairs of rows, and each row's atom."""
    centers, counts = edge_index.ravel(), neighbor_counts(edge_index)
    rows = rows_needed(counts, slots)
    row_of_edge = (rows.cumsum() - rows)[centers] + number_edges(centers, counts) // slots
    return row_of_edge.reshape(2, -1), np.arange(len(rows)).repeat(rows)


def slot_tables(edge_index: np.ndarray, rows: int, slots: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Return `Batch.slots` and `Batch.pairs`. Every row gets the slots of the most crowded, and at least `slots`."""
    centers, counts, pairs = edge_index.ravel(), neighbor_counts(edge_index, rows), edge_index.shape[1]
    slots, slot_of_edge = max(slots, counts.max(initial=0)), number_edges(centers, counts)
    table = np.zeros((rows, slots, 4), np.int64)
    table[..., 0], table[..., 1] = np.arange(rows)[:, None], np.arange(slots)  # an unused slot is its own other end
    ends = np.roll(centers, pairs), np.roll(slot_of_edge, pairs)
    table[centers, slot_of_edge] = np.stack([*ends, np.tile(np.arange(pairs), 2), np.repeat([1, -1], pairs)], 1)
    return table, np.stack([*edge_index, slot_of_edge[:pairs]], 1)


def number_edges(centers: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Number the edges of each centre from 0, and return each edge's number."""
    order = np.argsort(centers.astype(np.min_scalar_type(len(counts))), kind="stable")  # short integers sort faster
    numbers = np.empty_like(centers)
    numbers[order] = np.arange(len(centers)) - (counts.cumsum() - counts).repeat(counts)
    return numbers
