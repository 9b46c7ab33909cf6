"""PaiNN (Schütt, Unke and Gastegger, arXiv:2102.03150) passes scalar and vector features."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mlip.config.fields import number
from mlip.config.schema import ModelConfig
from mlip.models.spec import Backbone, ModelSpec
from mlip.nn.layers import Linear, Role, conditioned, mlp, mlp_readout
from mlip.nn.neighborhood import Neighborhood
from mlip.nn.radial import BesselBasis, Envelope


class Block(nn.Module):
    """Does one message and one update. The first has no vectors to pass on, and the last has none to update."""

    def __init__(self, spec: ModelSpec, first: bool, last: bool) -> None:
        super().__init__()
        width, self.width, self.last = spec.width, spec.width, last
        self.message_scale = max(spec.mean_neighbors, 1) ** -0.5
        self.norm_offset = spec.constants.norm_offset
        paths = 2 if first else 3
        self.message = mlp(width, width, paths * width, gain=0.5)
        self.filters = nn.ModuleList(Linear(spec.constants.basis.count + 1, width, Role.INPUT) for _ in range(paths))
        self.mix = Linear(width, 2 * width)
        self.update = mlp(2 * width, width, (2 if last else 3) * width, gain=0.2)

    def forward(
        self, scalars: Tensor, vectors: Tensor | None, basis: Tensor, directions: Tensor, neighborhood: Neighborhood
    ) -> tuple[Tensor, Tensor | None]:
        """Update `scalars` [atoms, width] and `vectors` [atoms, 3, width]. `basis` and `directions` are by pair."""
        sources = (self.message(scalars) * self.message_scale).split(self.width, -1)
        filters = [linear(basis) for linear in self.filters]
        scalars = scalars + neighborhood.convolve(filters[0], sources[0][:, None]).squeeze(1)
        along_edges = neighborhood.convolve_along(directions, filters[1], sources[1])
        if vectors is None:
            vectors = along_edges
        else:
            vectors = vectors + along_edges + neighborhood.convolve(filters[2], sources[2][:, None] * vectors)

        u, v = self.mix(vectors).chunk(2, -1)
        norms = (v.square().sum(1) + self.norm_offset).sqrt()
        gates = self.update(torch.cat([scalars, norms], -1)).split(self.width, -1)
        scalars = scalars + gates[0] + gates[1] * (u * v).sum(1)
        return scalars, None if self.last else vectors + gates[2][:, None] * u


class PaiNN(Backbone):
    takes_rows = takes_conditions = True

    @dataclass(frozen=True)
    class Arguments(ModelConfig):
        name: str = "painn"
        width: int = 64
        layers: int = 3

    @dataclass(frozen=True)
    class Constants:
        basis: BesselBasis = BesselBasis(12)
        envelope: Envelope = Envelope()
        norm_offset: float = number(1e-2, least=1e-12, most=100)  # keeps the forces smooth where a vector vanishes

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        layers = spec.arguments.layers
        self.embedding = nn.Embedding(len(spec.elements), spec.width)
        self.blocks = nn.ModuleList(Block(spec, n == 0, n == layers - 1) for n in range(layers))
        self.readout = mlp_readout(spec.width, spec.width_ratio)

    def forward(
        self, species: Tensor, neighborhood: Neighborhood, conditions: Tensor | None = None
    ) -> dict[str, Tensor]:
        constants, pair_vectors = self.spec.constants, neighborhood.per_pair(neighborhood.edge_vectors)
        lengths = torch.linalg.vector_norm(pair_vectors, dim=-1, keepdim=True)
        fractions = lengths / self.spec.cutoff
        # The column of ones stands for the filter's bias, which must vanish at the cutoff too.
        basis = nn.functional.pad(constants.basis(fractions), (1, 0), value=1.0)
        basis = basis * constants.envelope(fractions.square())
        directions = pair_vectors / lengths
        scalars, vectors = conditioned(self.embedding(species), conditions).to(lengths.dtype), None
        for block in self.blocks:
            scalars, vectors = block(scalars, vectors, basis, directions, neighborhood)
        return {"energies": self.readout(scalars), "descriptors": scalars}
