"""An architecture and a loss as another package would write them: in ordinary torch, from mlip's public names."""

from dataclasses import dataclass

import torch
from torch import nn
from torch_geometric.nn import MessagePassing

from mlip.plugins import Backbone, Envelope, Loss, LossConfig, ModelConfig, number


class Block(MessagePassing):
    def __init__(self, width, frequencies):
        super().__init__(aggr="add")
        self.filter = nn.Linear(frequencies, width, bias=False)
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU())

    def forward(self, features, edge_index, basis):
        return features + self.mlp(self.propagate(edge_index, features=features, basis=basis))

    def message(self, features_j, basis):
        return features_j * self.filter(basis)


class Fourier(Backbone):
    """Filters made of cosines whose frequencies are drawn once."""

    @dataclass(frozen=True)
    class Arguments(ModelConfig):
        width: int = 16
        frequencies: int = number(6, least=1)

    @dataclass(frozen=True)
    class Constants:
        envelope: Envelope = Envelope()

    def __init__(self, spec):
        super().__init__(spec)
        width, count = spec.arguments.width, spec.arguments.frequencies
        self.register_buffer("frequencies", 10 * torch.rand(count))
        self.embedding = nn.Embedding(len(spec.elements), width)
        self.blocks = nn.ModuleList(Block(width, count) for _ in range(spec.arguments.layers))
        self.readout = nn.Linear(width, 1)

    def forward(self, species, neighborhood):
        graph = neighborhood.graph()
        fractions = graph.edge_vectors.norm(dim=1, keepdim=True) / self.spec.arguments.cutoff
        basis = torch.cos(fractions * self.frequencies) * self.spec.constants.envelope(fractions.square())
        features = self.embedding(species)
        for block in self.blocks:
            features = block(features, graph.edge_index, basis)
        return {"energies": self.readout(features)[:, 0], "descriptors": features}


class Huber(Loss):
    @dataclass(frozen=True)
    class Arguments(LossConfig):
        delta: float = number(0.01, above=0)

    def penalty(self, label, errors, reference):
        each = nn.functional.huber_loss(errors, torch.zeros_like(errors), reduction="none", delta=self.arguments.delta)
        return each.sum(1) / self.arguments.delta
