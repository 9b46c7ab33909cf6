"""Pieces of a few fixed shapes, so that a GPU can replay a recorded pass. The shapes are fitted to the data."""

import heapq
import itertools
import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mlip.data.sampling.pieces import ATOM_COST, SLOTS_PER_ATOM, Counts, Cutter, Piece

MAX_SHAPES = 8  # each holds a CUDA graph
PASS_SHARE = 0.2  # one more pass must save this share of the work that a rank has in a step
MISFIT_COST = 10  # passes: a frame that fits no shape runs with no graph
SAMPLED_FRAMES, SAMPLED_SHARES = 3000, 48  # the most on which shapes are tried
ATOM_SHARES = (1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.13, 0.08, 0.04)  # of the largest piece: the sizes to try


class Shape(NamedTuple):
    frames: int  # with one to spare, which takes the added atoms
    atoms: int
    slots: int  # even


@dataclass(frozen=True)
class ShapeCutter(Cutter):
    """Made by `fitted`."""

    shapes: tuple[Shape, ...] = ()
    pass_cost: float = 0.0  # in slots

    def cut(self, frames: Iterable[int]) -> list[Piece]:
        """The cheapest runs of these frames, which must come with the most crowded first."""
        frames = list(frames)
        ends = self._cheapest(*self._profile(frames))[1]
        return [frames[start:end] for start, end in itertools.pairwise((0, *ends))]

    def shape_of(self, piece: Piece) -> Shape | None:
        """The cheapest that holds it."""
        atoms, slots = self.sizes[piece].sum(), self.most_neighbors[piece].max(initial=0)
        fits = (one for one in self.shapes if one.frames > len(piece) and one.atoms >= atoms and one.slots >= slots)
        return min(fits, key=_cost, default=None)

    def _profile(self, frames: Piece) -> tuple[list[int], list[int]]:
        """The atoms before each frame and after the last, and the slots that each needs."""
        return [0, *self.sizes[frames].cumsum().tolist()], self.most_neighbors[frames].tolist()

    def _cheapest(self, before: list[int], slots: list[int]) -> tuple[float, tuple[int, ...]]:
        """The cost, and where the pieces end. A shape always takes as many frames as it can hold."""
        best: dict[int, tuple[float, tuple[int, ...]]] = {0: (0.0, ())}
        reached = [0]
        while (start := heapq.heappop(reached)) < len(slots):
            ends = [
                (end, _cost(shape))
                for shape in self.shapes
                if shape.slots >= slots[start] and (end := bisect_right(before, before[start] + shape.atoms) - 1) > start
            ]
            for end, cost in ends or [(start + 1, MISFIT_COST * self.pass_cost)]:
                option = best[start][0] + cost + self.pass_cost, (*best[start][1], end)
                if end not in best:
                    heapq.heappush(reached, end)
                best[end] = min(best.get(end, option), option)
        return best[start]


def fitted(cutter: Cutter, batches: Iterable[Counts], ranks: int) -> ShapeCutter:
    """With the shapes that make the first of these global `batches` cheapest, found one by one and then revised."""
    shares: list[Piece] = []
    for batch in batches:
        shares += filter(None, cutter.share_out(batch, ranks))
        if sum(map(len, shares)) >= SAMPLED_FRAMES or len(shares) >= SAMPLED_SHARES:
            break
    work = np.mean([cutter.costs(np.array(share)).sum() for share in shares])
    blank = ShapeCutter(**vars(cutter), pass_cost=PASS_SHARE * float(work))
    # The frames that are hardest to fit, however rare.
    extremes = [[int(np.argmax(values))] for values in (cutter.sizes, cutter.most_neighbors)]
    profiles = [blank._profile(share) for share in shares + extremes]
    candidates = _candidates(profiles, cutter.max_atoms, frames=max(map(len, shares)) + 1)

    def best_addition(kept: tuple[Shape, ...]) -> Shape:
        def total(shape: Shape) -> float:
            trial = replace(blank, shapes=(*kept, shape))
            return sum(trial._cheapest(*profile)[0] for profile in profiles)

        return min(candidates, key=total)

    shapes: tuple[Shape, ...] = ()
    for _ in range(2 * MAX_SHAPES):  # in the second half, the oldest gives way each time
        kept = shapes[1 - MAX_SHAPES :]
        shapes = (*kept, best_addition(kept))
    return replace(blank, shapes=tuple(sorted(set(shapes))))


def _candidates(profiles: Sequence[tuple[list[int], list[int]]], max_atoms: int, frames: int) -> list[Shape]:
    """A grid that reaches the largest share and the most crowded frame, within the limits of any piece."""
    most_atoms = min(max_atoms, max(before[-1] for before, _ in profiles))
    needed = [count for _, slots in profiles for count in slots]
    of_slots = {*np.geomspace(max(np.median(needed), 2), max(*needed, 2), 8)}
    grid = set()
    for slots in {2 * math.ceil(round(count, 6) / 2) for count in of_slots}:
        limit = min(most_atoms, max_atoms * SLOTS_PER_ATOM // max(slots, SLOTS_PER_ATOM))
        grid |= {Shape(frames, max(math.ceil(limit * share), 2), slots) for share in ATOM_SHARES}
    return sorted(grid)


def _cost(shape: Shape) -> int:
    return shape.atoms * (ATOM_COST + shape.slots)
