"""Lay edges out as [atoms, slots], so that a sum over neighbours is a matrix product and not a scatter."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from mlip.graph.batch import Batch


@dataclass(frozen=True)
class Neighborhood:
    """An atom has one row of slots, as long as the most crowded atom needs. Unused slots lie beyond the cutoff.

    An architecture that `takes_rows` may get several shorter rows for an atom, and uses `to_rows` and `to_atoms`.
    """

    edge_vectors: Tensor  # [rows, slots, 3], Å, from the atom to its neighbour
    neighbors: Tensor  # [rows * slots], the row in which the neighbour holds the same edge
    reverse: Tensor  # [rows * slots], the same as a place among all slots
    slots: Tensor  # these three as in `Batch`
    pairs: Tensor
    atom_of_row: Tensor | None
    atoms: int

    @classmethod
    def of(cls, batch: Batch, vectors: Tensor, cutoff: float) -> "Neighborhood":
        """Build the neighbourhood from a batch that is laid out, and its pairs' `vectors` [pairs, 3]."""
        assert batch.slots is not None and batch.pairs is not None
        shape = batch.slots.shape[:2]
        neighbors, their_slots, pair, signs = batch.slots.flatten(0, 1).unbind(1)
        along = F.pad(vectors, (0, 0, 0, 1)).index_select(0, pair)  # with a spare row, in case there is no pair
        edge_vectors = (along * signs[:, None]).masked_fill(signs[:, None] == 0, cutoff).unflatten(0, shape)
        tables = batch.slots, batch.pairs, batch.atom_of_row, batch.numbers.shape[0]
        return cls(edge_vectors, neighbors.contiguous(), neighbors * shape[1] + their_slots, *tables)

    def to_rows(self, values: Tensor) -> Tensor:
        """Give each row its atom's value: from [atoms, ...] to [rows, ...]."""
        return values if self.atom_of_row is None else values.index_select(0, self.atom_of_row)

    def to_atoms(self, values: Tensor) -> Tensor:
        """Sum each atom's rows: from [rows, ...] to [atoms, ...]."""
        if self.atom_of_row is None:
            return values
        return values.new_zeros(self.atoms, *values.shape[1:]).index_add(0, self.atom_of_row, values)

    def graph(self) -> Any:
        """Return a torch-geometric `Data`, with `edge_index` from neighbour to atom and `edge_vectors` [edges, 3]."""
        from torch_geometric.data import Data  # it imports torch's compiler, which takes seconds

        atoms, slots = self.edge_vectors.shape[:2]
        edge_index = torch.stack([self.neighbors, torch.arange(atoms * slots, device=self.neighbors.device) // slots])
        return Data(edge_index=edge_index, edge_vectors=self.edge_vectors.flatten(0, 1), num_nodes=atoms)

    def of_neighbors(self, values: Tensor) -> Tensor:
        """Return each neighbour's value: from [atoms, ...] to [rows, slots, ...]."""
        return self.to_rows(values).index_select(0, self.neighbors).unflatten(0, self.edge_vectors.shape[:2])

    def flip(self, values: Tensor) -> Tensor:
        """Hand each edge's value, [rows, slots, ...], to the atom at its other end."""
        return _Flip.apply(values, self.reverse)

    def read_along(self, harmonics: Tensor, features: Tensor, of_directions: Callable[[Tensor], Tensor]) -> Tensor:
        """Project each neighbour's `features` [atoms, components, channels] on its edge: [rows, slots, channels].

        `harmonics` are [rows, slots, components]. `of_directions` makes more, for a neighbour that has no row here.
        """
        return self.flip(harmonics @ self.to_rows(features))

    def per_pair(self, values: Tensor) -> Tensor:
        """Lay [rows, slots, channels] out as a convolution's filters. Here that changes nothing; see paired.py."""
        return values

    def convolve(self, filters: Tensor, values: Tensor) -> Tensor:
        """Sum a filter times the `values` [atoms, components, channels] over each atom's neighbours.

        `filters` are as `per_pair` lays them out, the same from both ends of a pair, and zero beyond the cutoff.
        """
        return self.to_atoms((filters[:, :, None] * self.of_neighbors(values)).sum(1))

    def convolve_along(self, directions: Tensor, filters: Tensor, values: Tensor) -> Tensor:
        """Convolve `values` [atoms, channels], each times its edge's direction, to [atoms, 3, channels]."""
        return self.to_atoms(directions.mT @ (filters * self.of_neighbors(values)))


class _Flip(torch.autograd.Function):
    """The permutation is its own inverse, so its gradient is another gather where autograd would scatter."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, reverse: Tensor) -> Tensor:
        ctx.reverse = reverse
        return values.flatten(0, 1).index_select(0, reverse).view(values.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Flip.apply(gradient, ctx.reverse), None
