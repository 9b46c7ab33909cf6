"""A bounded sample of frames, so that a test costs the same on a set of any size."""

import numpy as np

from mlip.data.cache.frames import Frames
from mlip.data.sampling.groups import formula_identities, kind_identities
from mlip.data.sampling.hashing import scramble


def spread_over(indices: np.ndarray, most: int) -> np.ndarray:
    """At most so many of them, evenly spaced."""
    return indices[np.linspace(0, len(indices) - 1, min(len(indices), most)).astype(int)]


def gathered(frames: Frames, *names: str) -> list[np.ndarray]:
    """These flat arrays of the cache. A batch would need torch."""
    table = frames.store.table[frames.rows]
    return [frames.store.gather(name, table) for name in names]


def substances(frames: Frames) -> np.ndarray:
    """[frames]: a number that frames share if they have the same atoms, head, charge and spin."""
    return scramble(formula_identities(frames) + frames.sizes.astype(np.uint64)) ^ kind_identities(frames, digits=2)


def group_means(values: np.ndarray, identities: np.ndarray) -> np.ndarray:
    """For each value, the mean of those with its identity."""
    _, places, counts = np.unique(identities, return_inverse=True, return_counts=True)
    return (np.bincount(places, values) / counts)[places]


def group_sizes(identities: np.ndarray) -> np.ndarray:
    """For each identity, how often it occurs."""
    _, places, counts = np.unique(identities, return_inverse=True, return_counts=True)
    return counts[places]
