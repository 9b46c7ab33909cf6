"""Choose a few shapes that all micro-batches are padded to, so that a GPU can repeat a recorded pass.

An atom takes as many rows of one length as its neighbours need. Frames of any density then share a micro-batch,
and a shape is one number, the rows, which is rounded up to the next rung of a ladder.
"""

import math
from dataclasses import dataclass

import numpy as np

from mlip.data.frame_source import FrameSource
from mlip.graph.batch import Batch
from mlip.graph.microbatches import RowCutter
from mlip.graph.padding import LEAST, Shape
from mlip.graph.slots import neighbor_counts, rows_needed

RUNG = 2**0.25  # each shape over the one below
ROW_COST = 4  # the work on a row beyond that on its slots, in slots; an estimate
SAMPLED_FRAMES, SAMPLED_ATOMS = 500, 100_000  # the most that are looked at


@dataclass(frozen=True)
class Shapes:
    usual: Shape  # the rung of a rank's mean share of a batch

    @classmethod
    def of(cls, frames: FrameSource, batch_size: int, ranks: int) -> "Shapes":
        sample = np.random.default_rng(0).permutation(len(frames))[:SAMPLED_FRAMES]
        sample = sample[: 1 + np.searchsorted(frames.sizes[sample].cumsum(), SAMPLED_ATOMS)]
        batch = frames.batch(sample)
        counts = neighbor_counts(batch.edge_index.numpy(), len(batch.numbers))
        longest = 2 * math.ceil(max(counts.max(), 1) / 2)
        slots = min((*range(8, longest, 8), longest), key=lambda n: rows_needed(counts, n).sum() * (n + ROW_COST))
        batch_size = min(batch_size, len(frames))
        atoms = math.ceil(frames.sizes.mean() * math.ceil(batch_size / ranks))
        rows = math.ceil(atoms * rows_needed(counts, slots).mean())
        return cls(Shape(batch_size + 1, atoms, max(rows, 1), slots))

    def cutter(self, frames: FrameSource, max_atoms: int) -> RowCutter:
        return RowCutter(frames.sizes, 2 * frames.pairs // frames.sizes + self.usual.slots // 2, max_atoms)

    def holding(self, batch: Batch) -> Shape:
        """Return the smallest shape that holds the batch."""
        usual = self.usual
        rows = rows_needed(neighbor_counts(batch.edge_index.numpy()), usual.slots).sum()
        ratio = max(max(len(batch.numbers), LEAST) / usual.atoms, max(rows, LEAST) / usual.rows)
        scale = RUNG ** math.ceil(math.log(ratio, RUNG) - 1e-9)
        atoms, rows = math.ceil(usual.atoms * scale - 1e-6), math.ceil(usual.rows * scale - 1e-6)
        return Shape(usual.frames, atoms, rows, usual.slots)
