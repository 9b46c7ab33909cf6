"""The default model is E(3)-equivariant up to l=2 or 3, and is named for the real ("tesseral") harmonics.

Edges are many and atoms few, so an edge carries few numbers a channel. A neighbour's features are read off along
the edge, weighted by a function of its length, and expanded in harmonics at the receiving atom; with edges in
slots, both steps are batched matrix products. The many-body products are then taken on atoms, as in MACE
(arXiv:2206.07697).

Files of an earlier version lack the parts that are marked as of a later one.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mlip.config.fields import number
from mlip.config.schema import MAX_WIDTH, ModelConfig
from mlip.models.spec import Backbone, ModelSpec
from mlip.nn.elements import Chemistry, ElementBasis, ElementEmbedding
from mlip.nn.layers import Linear, Readout, Role, conditioned, mlp
from mlip.nn.neighborhood import Neighborhood
from mlip.nn.radial import BesselBasis, ContactBasis, Envelope
from mlip.nn.spherical import DegreeLinear, Sphere


def _embedding(spec: ModelSpec, size: int, role: Role, gain: float) -> ElementEmbedding:
    basis = spec.constants.elements
    parts = [basis, spec.constants.chemistry] if spec.version >= 3 else [basis]
    return ElementEmbedding(torch.cat([part(spec.elements) for part in parts], 1), basis.free_share, size, role, gain)


class ElementMessages(nn.Module):
    """Sends the first block's messages, where an atom has only its element's scalars, [atoms, width]."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.branch_scale = spec.constants.branch_scale
        self.channels = spec.width
        self.source = Linear(spec.width, 2 * spec.width)
        self.radial = Linear(spec.constants.radial_width, spec.width, Role.INPUT)

    def forward(self, scalars: Tensor, harmonics: Tensor, radial: Tensor, neighborhood: Neighborhood) -> Tensor:
        sender, receiver = self.source(scalars).chunk(2, -1)
        edges = self.radial(radial) * neighborhood.of_neighbors(sender)
        return neighborhood.to_atoms(harmonics.mT @ edges).transpose(0, 1) * (1 + self.branch_scale * receiver)


class FeatureMessages(nn.Module):
    """Sends a later block's messages. Some features also travel whole, since their part across an edge tells a torsion.

    From version 3 those are all degrees of a few further channels. Before, they were the vectors of every channel.
    """

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        width, max_l, radial_width = spec.width, spec.arguments.max_l, spec.constants.radial_width
        self.branch_scale = spec.constants.branch_scale
        self.sphere = Sphere(max_l)
        self.source = DegreeLinear(width, width, max_l)
        self.radial = Linear(radial_width, width, Role.INPUT)
        further = math.ceil(width / spec.constants.width_over_whole) if spec.version >= 3 else 0
        self.channels, self.sends_all_degrees = width + further, further > 0
        if self.sends_all_degrees:
            self.whole_source = DegreeLinear(width, further, max_l)
            self.whole_radial = Linear(radial_width, further, Role.INPUT)
        else:
            self.vector_source = Linear(width, width)
            self.vector_radial = Linear(radial_width, width, Role.INPUT)

    def forward(self, features: Tensor, harmonics: Tensor, radial: Tensor, neighborhood: Neighborhood) -> Tensor:
        along_edges = neighborhood.read_along(harmonics, self.source(features).transpose(0, 1), self.sphere.harmonics)
        expanded = neighborhood.to_atoms(harmonics.mT @ (self.radial(radial) * along_edges)).transpose(0, 1)
        of_pairs = neighborhood.per_pair(radial)
        if self.sends_all_degrees:
            whole = neighborhood.convolve(self.whole_radial(of_pairs), self.whole_source(features).transpose(0, 1))
            return torch.cat([whole.transpose(0, 1), self.branch_scale * expanded], -1)
        vectors = neighborhood.convolve(self.vector_radial(of_pairs), self.vector_source(features[1:4].transpose(0, 1)))
        return torch.add(self.sphere.embed(vectors.transpose(0, 1), 1), expanded, alpha=self.branch_scale)


class Block(nn.Module):
    """Features are [components, atoms, width], but only scalars enter the first block and leave the last."""

    def __init__(self, spec: ModelSpec, first: bool, last: bool) -> None:
        super().__init__()
        width, max_l, self.first = spec.width, spec.arguments.max_l, first
        self.branch_scale = spec.constants.branch_scale
        self.message_scale = max(spec.mean_neighbors, 1) ** -0.5
        if spec.version >= 3:  # messages add up in step, so a mean suits molecules and dense solids alike
            self.message_scale = spec.constants.message_gain / (spec.mean_neighbors + spec.constants.spare_neighbors)
        self.sphere = Sphere(max_l)
        self.messages = ElementMessages(spec) if first else FeatureMessages(spec)
        self.mix = DegreeLinear(self.messages.channels, width, max_l)
        self.left = DegreeLinear(width, width, max_l)
        self.right = DegreeLinear(width, width, max_l)
        self.update = mlp((max_l + 3) * width, width, width if last else (max_l + 2) * width, gain=0.2)
        self.output = None if last else DegreeLinear(width, width, max_l)

    def forward(
        self, features: Tensor, harmonics: Tensor, radial: Tensor, neighborhood: Neighborhood, damping: Tensor | None
    ) -> Tensor:
        """Update the features, given `harmonics` and `radial` [rows, slots, ...], and `damping` [atoms, 1]."""
        return self.updated(features, self.messages(features, harmonics, radial, neighborhood), damping)

    def updated(self, features: Tensor, messages: Tensor, damping: Tensor | None) -> Tensor:
        """Return the features after the part of the block that each atom does on its own."""
        sphere, messages = self.sphere, self.mix(messages)
        messages = messages if damping is None else messages * damping
        features = sphere.embed(features[None], 0) if self.first else features
        features = torch.add(features, messages, alpha=self.message_scale)

        left, right, product = self._multiply(features)
        invariants = torch.cat([features[0], *sphere.dots(left, right), (product * features).mean(0)], -1)
        # Bounded, so that the products cannot run away on a geometry far from the data.
        update = self.update(invariants * (1 + invariants.square().mean(-1, keepdim=True)).rsqrt())
        if self.output is None:
            return features[0] + update
        update = update.unflatten(1, (sphere.max_l + 2, -1)).transpose(0, 1)
        gated = torch.add(sphere.gate(left, update[1:]), product, alpha=self.branch_scale)
        return torch.add(features, self.output(gated) + sphere.embed(update[:1], 0), alpha=self.branch_scale)

    def _multiply(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return two mixtures of the features, and their product."""
        if self.left.is_one_product:
            both = self.left.in_one_product(features, self.right)
            left, right = both.chunk(2, -1)
            return left, right, self.sphere.product_of_halves(both)
        left, right = self.left(features), self.right(features)
        return left, right, self.sphere.product(left, right)


class Offsets(nn.Embedding):
    """Takes up what the reference energies got wrong, which would otherwise have to be carried through the features."""

    role = Role.OFFSETS


class PairEnergy(nn.Module):
    """Gives an energy for each edge and each atom that passes through no block. It is new in version 2.

    It rises exponentially as two atoms close in, so the blocks need not learn the steep part of a compressed frame.
    """

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.constants = constants = spec.constants
        self.weights = _embedding(spec, constants.radial_width, Role.FIXED, 0.2)
        self.offsets = Offsets.from_pretrained(torch.zeros(len(spec.elements), 1), freeze=False)

    def forward(self, species: Tensor, ratios: Tensor, radial: Tensor, neighborhood: Neighborhood) -> Tensor:
        steep = neighborhood.to_atoms((radial * torch.exp(self.constants.pair_steepness * (1 - ratios))).sum(1))
        return self.constants.pair_scale * (steep * self.weights(species)).sum(-1) + self.offsets(species)[:, 0]


class Tesseral(Backbone):
    version = 3
    takes_rows = takes_conditions = True
    radii: Tensor  # [elements], Å

    @dataclass(frozen=True)
    class Arguments(ModelConfig):
        max_l: int = number(2, least=1, below=4)  # of the features

    @dataclass(frozen=True)
    class Constants:
        basis: BesselBasis = BesselBasis(8)
        envelope: Envelope = Envelope()
        radial_width: int = number(32, least=1, most=MAX_WIDTH)
        radial_gain: float = number(2.0, above=0, most=20)
        branch_scale: float = number(0.5, above=0, most=5)  # of the second of two things that are added
        # Of version 2:
        elements: ElementBasis = ElementBasis()
        contacts: ContactBasis = ContactBasis(8)
        density_scale: float = number(2.0, least=0, most=1000)
        pair_steepness: float = number(3.0, least=0, most=20)
        pair_scale: float = number(0.2, least=0, most=10)
        # Of version 3:
        chemistry: Chemistry = Chemistry()
        width_over_whole: int = number(3, least=1, most=MAX_WIDTH)
        message_gain: float = number(7.0, above=0, most=1000)
        spare_neighbors: float = number(3.0, least=0.01, most=1000)
        readout_scale: float = number(0.35, above=0, most=10)

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        constants, layers, width = spec.constants, spec.arguments.layers, spec.width
        self.sphere = Sphere(spec.arguments.max_l)
        functions = constants.basis.count + (constants.contacts.count if spec.version >= 2 else 0)
        self.radial = mlp(functions, constants.radial_width, constants.radial_width, Role.FIXED, Role.FIXED)
        if spec.version >= 2:
            self.embedding: nn.Module = _embedding(spec, width, Role.INPUT, 1.2)
            self.pairs = PairEnergy(spec)
            self.density = Linear(constants.radial_width, 1, Role.FIXED)
            radii = [constants.elements.radii[element] for element in spec.elements]
            self.register_buffer("radii", torch.tensor(radii, dtype=torch.float64), persistent=False)
        else:
            self.embedding = nn.Embedding(len(spec.elements), width)
        self.blocks = nn.ModuleList(Block(spec, n == 0, n == layers - 1) for n in range(layers))
        self.readout = Readout(width, spec.width_ratio)
        if spec.version >= 3:
            self.readout.multiplier *= constants.readout_scale
            self.radial_shares = _embedding(spec, constants.radial_width, Role.FIXED, 0.3)

    def forward(
        self, species: Tensor, neighborhood: Neighborhood, conditions: Tensor | None = None
    ) -> dict[str, Tensor]:
        lengths, ratios = torch.linalg.vector_norm(neighborhood.edge_vectors, dim=-1, keepdim=True), None
        fractions = lengths / self.spec.cutoff
        harmonics = self.sphere.harmonics(neighborhood.edge_vectors / lengths)
        if self.spec.version >= 2:
            radii = self.radii[species, None]
            ratios = lengths / (neighborhood.to_rows(radii)[:, None] + neighborhood.of_neighbors(radii))
        radial = self._radial(fractions, ratios)
        if self.spec.version >= 3:  # both elements shape an edge's radial features, alike from either end
            shares = self.radial_shares(species).to(radial.dtype) + 0.5
            radial = radial * (neighborhood.to_rows(shares)[:, None] + neighborhood.of_neighbors(shares))
        features = conditioned(self.embedding(species), conditions).to(lengths.dtype)
        damping = None
        if self.spec.version >= 2:
            damping = self._damping(neighborhood.to_atoms(self.density(radial).square().sum(1)))
        for block in self.blocks:
            features = block(features, harmonics, radial, neighborhood, damping)
        energies = self.readout(features)
        if self.spec.version >= 2:
            energies = energies + self.pairs(species, ratios, radial, neighborhood)
        return {"energies": energies, "descriptors": features}

    def _radial(self, fractions: Tensor, ratios: Tensor | None) -> Tensor:
        """Return each edge's radial features, from its length over the cutoff and over the sum of two radii."""
        constants = self.spec.constants
        basis = constants.basis(fractions)
        if ratios is not None:
            basis = torch.cat([basis, constants.contacts(ratios)], -1)
        return F.silu(self.radial(basis)) * (constants.radial_gain * constants.envelope(fractions.square()))

    def _damping(self, density: Tensor) -> Tensor:
        """Return a factor [atoms, 1] that weakens the messages to a crowded atom, as in MACE-MP-0b2."""
        return (1 + self.spec.constants.density_scale * (density / max(self.spec.mean_neighbors, 1))).rsqrt()
