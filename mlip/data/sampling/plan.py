"""The batch plan: a pure function of seed, step and frame sizes.

The global batch is formed first and dealt to ranks second, so the position in the data is one number, the
step, and it means the same on any number of ranks.
"""

import math

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


def default_batch_size(sizes: Indices) -> int:
    """About 64 atoms a step: on a CPU, many small steps learn fastest. It must not depend on the ranks."""
    return max(1, round(64 / float(sizes.mean())))


class BatchPlan:
    def __init__(self, frames: int, batch_size: int, seed: int) -> None:
        self.frames, self.seed = frames, seed
        self.steps_per_epoch = math.ceil(frames / batch_size)
        self.batch_size = batch_size
        self._epoch, self._order = -1, np.empty(0, np.int64)

    def batch(self, step: int) -> Indices:
        """The frames of step `step` (from 0), over all ranks."""
        epoch, position = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._order = epoch, np.random.default_rng([self.seed, epoch]).permutation(self.frames)
        return self._order[position * self.batch_size : (position + 1) * self.batch_size]
