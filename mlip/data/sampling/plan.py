"""Choose each step's frames, as a pure function of the seed and the step.

The global batch is formed first and dealt to ranks second, so the position in the data is one number, the
step, and it means the same on any number of ranks.
"""

import math
from collections.abc import Sequence

import numpy as np

Share = tuple[np.ndarray, int]  # some frames, and the number of draws from them in an epoch


def default_batch_size(sizes: np.ndarray) -> int:
    """Return a size of about 64 atoms, since on a CPU many small steps learn fastest. The ranks must not count."""
    return max(1, round(64 / float(sizes.mean())))


class BatchPlan:
    """A plan has each frame once in an epoch or, with `shares`, so many evenly spread draws from each group."""

    def __init__(self, frames: int, batch_size: int, seed: int, shares: Sequence[Share] = ()) -> None:
        self.frames, self.seed, self.shares = frames, seed, shares
        self.steps_per_epoch = math.ceil((sum(draws for _, draws in shares) or frames) / batch_size)
        self.batch_size = batch_size
        self._epoch, self._order = -1, np.empty(0, np.int64)

    def batch(self, step: int) -> np.ndarray:
        """Return the indices of the frames that all ranks share in step `step`, counted from 0."""
        epoch, position = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._order = epoch, self._drawn(np.random.default_rng([self.seed, epoch]))
        return self._order[position * self.batch_size : (position + 1) * self.batch_size]

    def _drawn(self, random: np.random.Generator) -> np.ndarray:
        if not self.shares:
            return random.permutation(self.frames)
        drawn = [np.resize(random.choice(group, min(n, len(group)), replace=False), n) for group, n in self.shares]
        return random.permutation(np.concatenate(drawn))


def head_shares(heads: np.ndarray, weights: Sequence[float]) -> list[Share]:
    """Return a share for each head, given each frame's head and how often an epoch draws a frame of each."""
    groups = [np.flatnonzero(heads == index) for index in range(len(weights))]
    return [(group, max(1, round(w * len(group)))) for group, w in zip(groups, weights, strict=True) if len(group)]
