"""A Tesseral model of one layer, made fast for dynamics.

In such a model all that an edge contributes is a harmonic times a function of its length and its two elements. Those
functions are put in a table. No atom needs another's features either, so the atoms go through in pieces that fit the
processor's cache, and memory hardly grows with their number.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from mlip.conditions import State
from mlip.models.architectures.tesseral import Tesseral
from mlip.models.file import ModelFile
from mlip.models.terms import Network, Repulsion
from mlip.nn.layers import Layer

INTERVALS = 384  # of a table, up to the cutoff. In each, a function is a cubic
MOST_ELEMENTS = 8  # each pair of them has a table
SLOTS_IN_PIECE = {"cpu": 12_000, "cuda": 4_000_000}
FAR = 1e7  # Å: where an unused slot points
_TERMS = {"network", "references", "repulsion", "state_energies", "lone_atoms"}
_FURTHER = 4  # functions beside the messages': the density, the pair energy, the closeness and r × repulsion


def can_tabulate(file: ModelFile) -> bool:
    spec = file.spec
    is_fit = spec.arguments.name == "tesseral" and spec.version >= 2 and spec.arguments.layers == 1
    return is_fit and not spec.outputs and {term.name for term in spec.terms} <= _TERMS


@dataclass(frozen=True)
class Rows:
    """Some atoms with their neighbours, which may be further atoms or images. The former come first."""

    positions: Tensor  # [all + 1, 3], float64; the last is at FAR
    kinds: Tensor  # [all + 1], each one's place among the elements of the table
    neighbors: Tensor  # [atoms, slots]; an unused slot names the last position


@dataclass(frozen=True)
class Outcome:
    energies: Tensor  # [atoms], float64
    sums: Tensor  # [3 or 12, all + 1]: forces, and perhaps virials as `Geometry.differentiate` has them
    virial: Tensor  # [3, 3], float64: the energy's derivative by a strain


class Tabulated:
    """For the structures of these `elements`, in one head and state, with more than one atom. It is in float32."""

    def __init__(
        self, file: ModelFile, elements: tuple[int, ...], head: int, state: State, device: torch.device
    ) -> None:
        exact, self.spec, self.device = file.potential("float64"), file.spec, device
        self.elements = elements  # in rising order
        (self._network,) = (term for term in self.spec.terms if isinstance(term, Network))
        assert isinstance(exact.backbone, Tesseral)
        numbers, weights = (
            torch.tensor(elements),
            torch.from_numpy(self.spec.conditions.weights(np.array([[head, *state]]))),
        )
        species = exact.species_of_number[numbers]
        scalars = exact.backbone.embedding(species) + (exact.conditioning(weights) if exact.conditioning else 0)
        self._table = self._tabulate(exact.backbone, scalars, species, numbers).to(device)
        references, binding = (offsets[species] for offsets in exact.offsets_of(head))
        self._references, self._is_pinned = references.to(device), bool(binding.any())
        self._of_kinds = (
            torch.cat([scalars, exact.backbone.pairs.offsets(species), binding[:, None]], 1).float().to(device)
        )
        self._state_energy = float(weights[0] @ exact.state_energies[head]) if self.spec.conditions.states[1:] else 0.0
        self._backbone: Any = exact.backbone.float().to(device)
        for module in self._backbone.modules():
            if isinstance(module, Layer):
                module.is_traced = FEW_PRODUCTS

    def __call__(self, rows: Rows, atoms_in_frame: int, by_atom: bool) -> Outcome:
        """`by_atom` asks for each atom's virial."""
        (atoms, slots), count = rows.neighbors.shape, len(rows.positions)
        energies = torch.empty(atoms, dtype=torch.float32, device=self.device)
        sums, virial = energies.new_zeros(12 if by_atom else 3, count), rows.positions.new_zeros(3, 3)
        size = max(1, -(-atoms // max(1, round(atoms * slots / SLOTS_IN_PIECE[self.device.type]))))
        coordinates = rows.positions.T.contiguous()
        for start in range(0, atoms, size):
            piece = slice(start, min(start + size, atoms))
            neighbors = rows.neighbors[piece].flatten().long()
            ends = coordinates.gather(1, neighbors.expand(3, -1)).unflatten(1, (-1, slots))
            vectors = (ends - coordinates[:, piece, None]).float().requires_grad_()  # [3, atoms, slots]
            with torch.enable_grad():
                found = self._energies(vectors, rows.kinds[piece], rows.kinds[neighbors].view(-1, slots))
                (by_edge,) = torch.autograd.grad(found.sum(), vectors)
            energies[piece] = found.detach()
            sums[:3, piece] += by_edge.sum(2)
            vectors, by_edge = vectors.detach().flatten(1), by_edge.flatten(1)
            sums[:3].scatter_add_(1, neighbors.expand(3, -1), -by_edge)
            virial += vectors @ by_edge.T
            if by_atom:
                sums[3:].scatter_add_(1, neighbors.expand(9, -1), (vectors[:, None] * by_edge).flatten(0, 1))
        constants = self._references[rows.kinds[:atoms]] + self._state_energy / max(atoms_in_frame, 1)
        return Outcome(energies + constants, sums, virial)

    def _energies(self, vectors: Tensor, kinds: Tensor, their_kinds: Tensor) -> Tensor:
        """[atoms]: what the terms `Network` and `Repulsion` give."""
        backbone, network, spec = self._backbone, self._network, self.spec
        lengths = vectors.square().sum(0).sqrt()
        tables = (kinds[:, None] * len(self._of_kinds) + their_kinds) * (INTERVALS + 1)
        functions = _Lookup.apply(lengths * (INTERVALS / spec.cutoff), tables, self._table)
        inverse = lengths.reciprocal()
        # The last row is no harmonic: with it, the same product divides the repulsion by r.
        harmonics = backbone.sphere.harmonics_first(vectors * inverse)
        moments = (
            torch.cat([harmonics, inverse[None]]).transpose(0, 1) @ functions
        )  # [atoms, components + 1, functions]
        density, pair_energy, closeness, _ = moments[:, 0, spec.width :].unbind(1)
        scalars, offsets, binding = self._of_kinds[kinds].split([spec.width, 1, 1], 1)
        messages = moments[:, :-1, : spec.width].transpose(0, 1)
        features = backbone.blocks[0].updated(scalars, messages, backbone.damping(density[:, None]))
        learned = backbone.readout(features) + pair_energy + offsets[:, 0]
        learned = network.energy_limit * torch.tanh(learned * (spec.energy_scale / network.energy_limit))
        if self._is_pinned:
            bonded = torch.tanh(network.switch_steepness * closeness).where(binding[:, 0] != 0, 1)
            learned = bonded * (binding[:, 0] + learned)
        return learned + moments[:, -1, -1]

    def _tabulate(self, backbone: Tesseral, scalars: Tensor, species: Tensor, numbers: Tensor) -> Tensor:
        """[pairs of kinds × intervals × 4 powers, values and then slopes]. A last interval holds zeros."""
        step, tables = self.spec.cutoff / INTERVALS, []
        lengths = (step * torch.arange(INTERVALS + 1, dtype=torch.float64)).clamp(min=1e-3 * step)[:, None]
        for pair in torch.cartesian_prod(*[torch.arange(len(species))] * 2):
            here, below, above = (
                self._functions(backbone, lengths + shift * step, scalars[pair], species[pair], numbers[pair])
                for shift in (0, -1e-5, 1e-5)
            )
            slopes = (above - below) / 2e-5  # for one interval
            rise, first, second = here.diff(dim=0), slopes[:-1], slopes[1:]
            cubics = torch.stack([here[:-1], first, 3 * rise - 2 * first - second, first + second - 2 * rise], 1)
            derived = F.pad(cubics[:, 1:] * torch.arange(1, 4)[:, None], (0, 0, 0, 1))
            tables.append(F.pad(torch.cat([cubics, derived], 2), (0, 0, 0, 0, 0, 1)))
        return torch.cat(tables).flatten(0, 1).float()

    def _functions(
        self, backbone: Tesseral, lengths: Tensor, scalars: Tensor, species: Tensor, numbers: Tensor
    ) -> Tensor:
        """[lengths, width + _FURTHER], for the edges from one kind of atom to another."""
        cutoff = self.spec.cutoff
        repulsion = torch.zeros_like(lengths)
        for term in (term for term in self.spec.terms if isinstance(term, Repulsion)):
            ends = numbers[:, None].expand(2, len(lengths))
            repulsion = lengths * term.halves(ends, lengths[:, 0], term.ends(ends, cutoff))[:, None]
        closeness = self._network.switch_envelope((lengths / cutoff).square())
        return torch.cat([backbone.edge_functions(lengths, scalars, species), closeness, repulsion], 1)


class _Lookup(torch.autograd.Function):
    """From `places` [atoms, slots], in intervals from the start of each one's table, to [atoms, slots, functions]."""

    @staticmethod
    def forward(ctx: Any, places: Tensor, tables: Tensor, table: Tensor) -> Tensor:
        places = places.nan_to_num(0).clamp_(max=INTERVALS).flatten()
        whole = places.floor()
        x = places - whole
        square = x * x
        powers = torch.stack([torch.ones_like(x), x, square, square * x], 1)
        first = 4 * (whole.int() + tables.flatten())
        found = F.embedding_bag(
            torch.stack([first, first + 1, first + 2, first + 3], 1), table, per_sample_weights=powers, mode="sum"
        )
        values, ctx.slopes = found.view(*tables.shape, -1).chunk(2, -1)
        return values

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return (gradient * ctx.slopes).sum(-1), None, None


import os

FEW_PRODUCTS = bool(os.environ.get("FP"))
SLOTS_IN_PIECE["cpu"] = int(os.environ.get("SP", 12000))
