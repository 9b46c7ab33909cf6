"""Pad a batch for a compiled model. What is added changes no result: it has no weight, and lies beyond any cutoff."""

import dataclasses
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlip.core.quantities import QUANTITIES
from mlip.graph.batch import Batch
from mlip.graph.slots import in_rows, most_neighbors, neighbor_counts, slot_tables

LEAST = 2  # of every size: torch's compiler makes graphs of their own for 0 and 1
_BY_ATOM = ("positions", "owned", "masked")
_BY_FRAME = ("cell", "pbc", "volume", "weight", "label_weights", "head")


class Shape(NamedTuple):
    """Gives the sizes of a batch whose atoms take several rows. All slots are filled, so that fixes the pairs too."""

    frames: int  # with one to spare, which takes the added atoms
    atoms: int
    rows: int
    slots: int  # even, so each frame has an even number left, and no added pair joins two frames


def padded(batch: Batch, element: int, shape: Shape | None = None) -> Batch:
    """Pad a batch with atoms of `element`, to a `shape` or else as little as can be, with one row an atom."""
    edge_index, atom_of_row = batch.edge_index.numpy(), None
    if shape:
        frames, atoms, rows, slots, pairs = *shape, shape.rows * shape.slots // 2
        of_rows, atom_of_row = in_rows(edge_index, slots)
        atom_of_row = np.pad(atom_of_row, (0, rows - len(atom_of_row)), constant_values=atoms - 1)
    else:
        sizes = len(batch.sizes), len(batch.numbers), most_neighbors(edge_index), edge_index.shape[1]
        frames, atoms, slots, pairs = (max(size, LEAST) for size in sizes)
        of_rows, rows = edge_index, atoms
    free = np.arange(rows).repeat(slots - neighbor_counts(of_rows, rows))
    of_rows = np.ascontiguousarray(np.hstack([of_rows, free[: 2 * (pairs - edge_index.shape[1])].reshape(-1, 2).T]))
    slot_table, pair_table = map(torch.from_numpy, slot_tables(of_rows, rows, slots))
    grown = {name: _grown(values, atoms) for name in _BY_ATOM if (values := getattr(batch, name)) is not None}
    grown |= {name: _grown(values, frames) for name in _BY_FRAME if (values := getattr(batch, name)) is not None}
    return dataclasses.replace(
        batch,
        **grown,  # type: ignore[arg-type]
        numbers=_grown(batch.numbers, atoms, element),
        frame_of_atom=_grown(batch.frame_of_atom, atoms, frames - 1),
        sizes=_grown(batch.sizes, frames, 1),  # energies are divided by them
        edge_index=torch.from_numpy(of_rows if atom_of_row is None else atom_of_row[of_rows]),
        shifts=_grown(batch.shifts, pairs),
        values={name: _grown(v, atoms if QUANTITIES[name].per_atom else frames) for name, v in batch.values.items()},
        has={name: _grown(has, frames) for name, has in batch.has.items()},
        slots=slot_table,
        pairs=pair_table,
        atom_of_row=None if atom_of_row is None else torch.from_numpy(atom_of_row),
        is_padding=torch.arange(pairs) >= edge_index.shape[1],
    )


def _grown(values: Tensor, length: int, fill: int = 0) -> Tensor:
    if len(values) == length:
        return values.contiguous()
    return torch.cat([values, values.new_full((length - len(values), *values.shape[1:]), fill)])
