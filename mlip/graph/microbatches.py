"""Choose which frames go through the model together, and on which rank. That changes no result beyond rounding.

In a micro-batch every atom gets as many slots as the most crowded one, so frames of unlike density are best kept apart.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[np.int64]
Microbatch = list[int]

SLOTS_PER_ATOM = 64  # a micro-batch of `max_atoms` atoms may have this many; with more, it gets fewer atoms
ATOM_COST = 16  # the work on an atom, in slots
# A micro-batch may waste a share of its slots, and beyond that as many as a further pass would cost. Both pass costs
# are estimates. On a GPU a small pass is expected to take as long as a large one.
WASTED_SHARE = 0.05
PASS_COST_ON_CPU, PASS_COST_ON_GPU = 700, 50_000


@dataclass(frozen=True)
class Cutter:
    sizes: Counts  # [frames], atoms
    most_neighbors: Counts  # [frames], of the most crowded atom
    max_atoms: int
    device_type: str = "cpu"

    def cut(self, frames: Iterable[int]) -> list[Microbatch]:
        """Return the frames as micro-batches, in their order. A frame that is beyond the limits goes alone."""
        microbatches: list[Microbatch] = []
        atoms = most = needed = 0
        for frame in frames:
            size, neighbors = int(self.sizes[frame]), int(self.most_neighbors[frame])
            atoms, most, needed = atoms + size, max(most, neighbors), needed + size * neighbors
            if not microbatches or self._is_too_much(atoms, most, needed):
                microbatches.append([])
                atoms, most, needed = size, neighbors, size * neighbors
            microbatches[-1].append(int(frame))
        return microbatches

    def _is_too_much(self, atoms: int, most: int, needed: int) -> bool:
        """Judge so many atoms, which need `needed` slots in all and `most` for the most crowded."""
        pass_cost = PASS_COST_ON_CPU if self.device_type == "cpu" else PASS_COST_ON_GPU
        is_too_large = atoms * max(most, SLOTS_PER_ATOM) > self.max_atoms * SLOTS_PER_ATOM
        return is_too_large or atoms * most - needed > WASTED_SHARE * needed + pass_cost

    def deal(self, batch: Counts, ranks: int) -> list[list[Microbatch]]:
        """Return each rank's micro-batches of a global batch, balanced by cost.

        All ranks get the same number of micro-batches, some of them empty, because FSDP communicates in every pass.
        """
        microbatches = [self.cut(share) for share in self.share_out(batch, ranks)]
        most = max(map(len, microbatches))
        return [of_rank + [[]] * (most - len(of_rank)) for of_rank in microbatches]

    def share_out(self, batch: Counts, ranks: int) -> list[list[int]]:
        """Return each rank's frames, the most crowded first."""
        shares: list[list[int]] = [[] for _ in range(ranks)]
        loads = [0] * ranks
        costs = self.sizes[batch] * (ATOM_COST + self.most_neighbors[batch])
        for position in np.argsort(-costs, kind="stable"):
            rank = loads.index(min(loads))
            shares[rank].append(int(batch[position]))
            loads[rank] += int(costs[position])
        return [sorted(share, key=self.most_neighbors.__getitem__, reverse=True) for share in shares]


class RowCutter(Cutter):
    """Cuts for batches whose atoms take as many rows as they need. `most_neighbors` holds an atom's mean slots."""

    def _is_too_much(self, atoms: int, most: int, needed: int) -> bool:
        return atoms > self.max_atoms or needed > self.max_atoms * SLOTS_PER_ATOM
