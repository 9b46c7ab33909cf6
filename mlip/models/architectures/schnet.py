"""SchNet (Schütt et al., arXiv:1706.08566) has scalar features and continuous filters, here with SiLU activations."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mlip.config.fields import number
from mlip.config.schema import ModelConfig
from mlip.models.spec import Backbone, ModelSpec
from mlip.nn.layers import Linear, Role, conditioned, mlp, mlp_readout
from mlip.nn.neighborhood import Neighborhood
from mlip.nn.radial import Envelope, GaussianBasis


class Block(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.source = Linear(spec.width, spec.width)
        self.filter = mlp(spec.constants.basis.count, spec.width, spec.width, first=Role.INPUT)
        self.update = mlp(spec.width, spec.width, spec.width)

    def forward(self, scalars: Tensor, basis: Tensor, weights: Tensor, neighborhood: Neighborhood) -> Tensor:
        """Update `scalars` [atoms, width] by messages that are summed with `weights` [rows, 1, slots]."""
        messages = self.filter(basis) * neighborhood.of_neighbors(self.source(scalars))
        return scalars + self.update(neighborhood.to_atoms((weights @ messages)[:, 0]))


class SchNet(Backbone):
    takes_rows = takes_conditions = True

    @dataclass(frozen=True)
    class Arguments(ModelConfig):
        name: str = "schnet"
        width: int = 64
        layers: int = 3

    @dataclass(frozen=True)
    class Constants:
        basis: GaussianBasis = GaussianBasis(16)
        envelope: Envelope = Envelope()
        message_gain: float = number(4.0, above=0, most=100)

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self.message_scale = spec.constants.message_gain * max(spec.mean_neighbors, 1) ** -0.5
        self.embedding = nn.Embedding(len(spec.elements), spec.width)
        self.blocks = nn.ModuleList(Block(spec) for _ in range(spec.arguments.layers))
        self.readout = mlp_readout(spec.width, spec.width_ratio)

    def forward(
        self, species: Tensor, neighborhood: Neighborhood, conditions: Tensor | None = None
    ) -> dict[str, Tensor]:
        fractions = torch.linalg.vector_norm(neighborhood.edge_vectors, dim=-1, keepdim=True) / self.spec.cutoff
        basis = self.spec.constants.basis(fractions)
        weights = self.spec.constants.envelope(fractions.square()).mT * self.message_scale
        scalars = conditioned(self.embedding(species), conditions).to(fractions.dtype)
        for block in self.blocks:
            scalars = block(scalars, basis, weights, neighborhood)
        return {"energies": self.readout(scalars), "descriptors": scalars}
