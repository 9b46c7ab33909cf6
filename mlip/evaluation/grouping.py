"""Group frames by arithmetic on whole columns, since a set may have millions."""

from collections.abc import Sequence

import numpy as np

from mlip.data.frames import Frames
from mlip.data.sampling.groups import formula_identities
from mlip.data.sampling.outliers import find_outliers


def group_numbers(*columns: np.ndarray) -> np.ndarray:
    """Return each frame's group number, from 0. Frames that agree in all columns share one."""
    order = np.lexsort(columns)
    is_first = np.zeros(len(order), bool)
    for column in columns:
        is_first[1:] |= column[order[1:]] != column[order[:-1]]
    numbers = np.empty(len(order), np.int64)
    numbers[order] = np.cumsum(is_first)
    return numbers


def ranks_in_groups(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return each frame's rank in its group: 0 for the lowest value, 1 for the next, and so on."""
    order, sizes = np.lexsort((values, groups)), np.bincount(groups)
    ranks = np.empty(len(order), np.int64)
    ranks[order] = np.arange(len(order)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return ranks


def lowest_in_groups(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the index of the frame with the lowest value in each group."""
    sizes = np.bincount(groups)
    return np.lexsort((values, groups))[np.cumsum(sizes) - sizes]


def substances(frames: Frames) -> np.ndarray:
    """Return each frame's group number. Frames share one if their energies per atom can be compared.

    They share head, charge, spin and composition. Periodic frames need only the same shares of the elements, so that
    cells of any size are in one group.
    """
    is_scalable = frames.column("pbc").any(1) & (frames.column("charge") == 0)
    return group_numbers(formula_identities(frames), np.where(is_scalable, 0, frames.sizes), *frames.conditions().T)


def energies_per_atom(frames: Frames) -> np.ndarray:
    """Return each frame's reference energy in eV/atom, or infinity where it has none."""
    return np.where(frames.has("energy"), frames.column("energy") / frames.sizes, np.inf)


def force_sizes(frames: Frames) -> np.ndarray:
    """Return each frame's RMS reference force in eV/Å, or 0 where it has none."""
    return np.sqrt(np.where(frames.has("forces"), frames.column("force_squares"), 0) / (3 * frames.sizes))


def read_together(sets: Sequence[Frames], known_elements: Sequence[int]) -> Frames:
    """Return all sound frames of the sets' heads that were read with the first set, a run's training frames too.

    A test set is often too small to hold the ground state, or every surface.
    """
    first, heads = sets[0], np.concatenate([np.unique(frames.column("head")) for frames in sets])
    whole = Frames(first.store, None, first.replaced, first.masks_fixed, first.heads)
    is_known = whole.count_of(known_elements) == whole.sizes
    usable = whole.select(is_known & (whole.weights > 0) & np.isin(whole.column("head"), heads))
    return usable.select(~np.isin(usable.rows, find_outliers(usable).frames.rows)) if len(usable) else usable
