"""This is what the terms of the energy see of a batch, and the only code that differentiates for forces and stress."""

import dataclasses
import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlip.core.conditions import Conditions, interpolation
from mlip.core.quantities import VOIGT
from mlip.graph.batch import Batch
from mlip.nn.neighborhood import Neighborhood


class Geometry:
    """Offers the atoms' places in three forms. Each is a variable of its own, so a term pays only for what it takes.

    `neighborhood`: all edges, in the network's precision. `pairs`: some of the pairs, in float64. `placed`: positions
    and cells, for a term that reaches beyond the cutoff.
    """

    def __init__(
        self, batch: Batch, species: Tensor, cutoff: float, dtype: torch.dtype, is_traced: bool = False
    ) -> None:
        kind = Neighborhood
        if is_traced:
            from mlip.nn.paired import PairedNeighborhood as kind  # slow to import
        # A batch is laid out beforehand for a GPU or a compiled graph. There no size may depend on a computed value.
        self._has_fixed_sizes = batch.slots is not None
        self.batch = batch = batch.laid_out()
        self.species, self.dtype, self.is_traced = species, dtype, is_traced
        first, second = batch.edge_index
        cells = batch.cell.index_select(0, batch.frame_of_atom[first])
        offsets = (batch.shifts[:, None].to(cells.dtype) @ cells)[:, 0]
        # In float64, so that positions far from the origin lose nothing.
        self._vectors = batch.positions.index_select(0, second) - batch.positions.index_select(0, first) + offsets
        if batch.is_padding is not None:
            self._vectors = self._vectors.masked_fill(batch.is_padding[:, None], cutoff)
        self._edges = kind.of(batch, self._vectors.to(dtype), cutoff)
        self.neighborhood = dataclasses.replace(self._edges, edge_vectors=_variable(self._edges.edge_vectors))
        self._pairs: list[tuple[Tensor, Tensor]] = []

    def pairs(self, within: Tensor) -> tuple[Tensor, Tensor]:
        """Return `edge_index` [2, found] and vectors [found, 3] of at least the pairs shorter than `within` [pairs]."""
        edge_index, vectors = self.batch.edge_index, self._vectors
        if not self._has_fixed_sizes:
            (found,) = (torch.linalg.vector_norm(vectors, dim=1) < within).nonzero(as_tuple=True)
            edge_index, vectors = edge_index[:, found], vectors[found]
        vectors = _variable(vectors)
        if vectors.shape[0]:
            self._pairs.append((edge_index, vectors))
        return edge_index, vectors

    @functools.cached_property
    def placed(self) -> tuple[Tensor, Tensor]:
        """Return positions [atoms, 3] and cells [frames, 3, 3]."""
        return _variable(self.batch.positions), _variable(self.batch.cell)

    def of_elements(self, table: Tensor) -> Tensor:
        """Return each atom's entry of a table [elements] or [heads, elements]."""
        if table.ndim == 1:
            return table[self.species]
        assert self.batch.head is not None
        return table[self.batch.head[self.batch.frame_of_atom], self.species]

    def knot_weights(self, conditions: Conditions) -> Tensor:
        """Return `Conditions.weights` for each frame's head and state, [frames, knots]."""
        batch, device = self.batch, self.species.device
        assert batch.head is not None
        points = torch.stack([batch.head.double(), batch.values["charge"], batch.values["spin"]], 1)
        axes = constant(tuple(knot.axis for knot in conditions.knots), device)
        return interpolation(points.index_select(1, axes), constant(conditions.hats, device))

    def to_atoms(self, edge_index: Tensor, first: Tensor, second: Tensor) -> Tensor:
        """Sum what each pair gives to its first atom and to its second, to [atoms, ...]."""
        total = first.new_zeros(self.species.shape[0], *first.shape[1:])
        return total.index_add(0, edge_index.reshape(-1), torch.cat([first, second])).to(self.dtype)

    def differentiate(self, energy: Tensor, create_graph: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Return forces [atoms, 3], stress [frames, 6] and virials [atoms, 3, 3], from one backward pass.

        The virials sum to the energy's derivative by a strain. An edge's goes to the neighbour, which is what makes
        the heat flux of a model of one layer exact (Fan et al., Phys. Rev. B 92, 094301).
        """
        batch, placed = self.batch, vars(self).get("placed", ())
        variables = [self.neighborhood.edge_vectors, *(vectors for _, vectors in self._pairs), *placed]
        gradients = iter(torch.autograd.grad(energy, variables, create_graph=create_graph, materialize_grads=True))

        by_edge = next(gradients)
        inward = -self._edges.flip(by_edge)
        forces = self._edges.to_atoms((by_edge + inward).sum(1))
        virials = self._edges.to_atoms(self._edges.edge_vectors.mT @ inward)
        for (edge_index, vectors), by_pair in zip(self._pairs, gradients, strict=False):
            half_virial = (vectors[:, :, None] * by_pair[:, None] / 2).flatten(1)
            ends = torch.cat([by_pair, half_virial], 1), torch.cat([-by_pair, half_virial], 1)
            of_atoms = self.to_atoms(edge_index, *ends)  # in one sum, for fewer kernels
            forces, virials = forces + of_atoms[:, :3], virials + of_atoms[:, 3:].unflatten(1, (3, 3))
        by_strain = batch.sum_by_frame(virials.double())
        if placed:  # a strain moves the positions and the cell together
            by_position, by_cell = gradients
            forces = forces - by_position.to(forces.dtype)
            of_frames = batch.sum_by_frame(batch.positions[:, :, None] * by_position[:, None]) + batch.cell.mT @ by_cell
            by_strain = by_strain + of_frames
            virials = virials + (of_frames / batch.sizes.clamp(min=1)[:, None, None])[batch.frame_of_atom]

        inverse_volume = torch.where(batch.volume > 0, 1 / batch.volume, 0)
        symmetric = by_strain.flatten(1)[:, constant(VOIGT, by_strain.device)].sum(1) / 2
        return forces, symmetric * inverse_volume[:, None], virials


def _variable(values: Tensor) -> Tensor:
    """Return the values as a variable to differentiate by. A history that they have, as for a Hessian, is kept."""
    return values.view_as(values) if values.requires_grad else values.detach().requires_grad_()


@functools.lru_cache(maxsize=256)
def constant(values: tuple[Any, ...], device: torch.device) -> Tensor:
    """Return numbers as a tensor of 64 bits, which is copied to a device only once."""
    return torch.from_numpy(np.array(values)).to(device)
