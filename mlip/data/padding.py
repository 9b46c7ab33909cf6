"""Pad a batch for a compiled model. What is added changes no result: it has no weight, and lies beyond any cutoff."""

import dataclasses

import numpy as np
import torch
from torch import Tensor

from mlip.data.batch import Batch
from mlip.data.sampling.shapes import Shape
from mlip.data.slots import most_neighbors, neighbor_counts
from mlip.quantities import QUANTITIES

LEAST = 2  # of every size: torch's compiler makes graphs of their own for 0 and 1
_BY_ATOM, _BY_FRAME = ("positions", "owned", "masked"), ("cell", "pbc", "volume", "weight")


def padded(batch: Batch, element: int, shape: Shape | None = None) -> Batch:
    """To a `shape`, whose slots are then all filled with pairs, or as little as can be. Added atoms are of `element`."""
    edge_index, real_frames = batch.edge_index.numpy(), len(batch.sizes)
    if shape:
        frames, atoms, slots, pairs = *shape, shape.atoms * shape.slots // 2
    else:
        sizes = real_frames, len(batch.numbers), most_neighbors(edge_index), edge_index.shape[1]
        frames, atoms, slots, pairs = (max(size, LEAST) for size in sizes)
    # With an even number of slots, each frame has an even number left, so no added pair joins two frames.
    free = np.arange(atoms).repeat(slots - neighbor_counts(edge_index, atoms))
    added = free[: 2 * (pairs - edge_index.shape[1])].reshape(-1, 2).T
    by_atom = {name: _grown(values, atoms) for name in _BY_ATOM if (values := getattr(batch, name)) is not None}
    return dataclasses.replace(
        batch,
        **by_atom,
        **{name: _grown(getattr(batch, name), frames) for name in _BY_FRAME},
        numbers=_grown(batch.numbers, atoms, element),
        frame_of_atom=_grown(batch.frame_of_atom, atoms, frames - 1),
        sizes=_grown(batch.sizes, frames, 1),  # energies are divided by them
        edge_index=torch.from_numpy(np.ascontiguousarray(np.hstack([edge_index, added]))),
        shifts=_grown(batch.shifts, pairs),
        is_padding=torch.arange(pairs) >= edge_index.shape[1],
        values={name: _grown(v, atoms if QUANTITIES[name].per_atom else frames) for name, v in batch.values.items()},
        has={name: _grown(has, frames) for name, has in batch.has.items()},
    ).laid_out(slots)


def _grown(values: Tensor, rows: int, fill: int = 0) -> Tensor:
    if len(values) == rows:
        return values.contiguous()
    return torch.cat([values, values.new_full((rows - len(values), *values.shape[1:]), fill)])
