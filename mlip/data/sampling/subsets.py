"""Take nested subsets of frames, for learning curves and for samples."""

import numpy as np

from mlip.data.frames import Frames
from mlip.data.sampling.hashing import digest, scramble


def subset(frames: Frames, size: int, seed: int) -> Frames:
    """Return the first `size` frames of one seeded order, so that a larger subset holds every smaller one.

    Frames of weight zero teach nothing, so they take no place in it.
    """
    frames = frames.select(frames.weights > 0)
    draws = scramble(frames.column("geometry_hash") ^ np.uint64(digest(("subset", seed))))
    order = np.lexsort((frames.column("content_hash"), draws))
    # The first frame of each element and head leads, so that every subset can be validated on the same frames.
    composition = frames.select(order).composition()
    first_items = np.unique(composition.indices, return_index=True)[1]
    leads = np.zeros(len(order), bool)
    leads[np.searchsorted(composition.indptr, first_items, side="right") - 1] = True
    leads[np.unique(frames.column("head")[order], return_index=True)[1]] = True
    return frames.select(np.sort(np.concatenate([order[leads], order[~leads]])[:size]))
