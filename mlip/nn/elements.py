"""Embed elements smoothly over the periodic table, so that rare ones borrow from others."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from ase.data import covalent_radii
from torch import Tensor, nn

from mlip.config.fields import number
from mlip.core import bonding
from mlip.core.periodic_table import F_ELECTRONS, GROUPS, PERIODS, check_by_number, place_of
from mlip.nn.layers import Linear, Role
from mlip.nn.radial import GaussianBasis


@dataclass(frozen=True)
class ElementBasis:
    """Holds what is known of an element before training. A model file records these fields."""

    groups: GaussianBasis = GaussianBasis(12, 1.6)
    periods: GaussianBasis = GaussianBasis(7, 0.9)
    f_counts: GaussianBasis = GaussianBasis(5, 0.85)
    radii: tuple[float, ...] = number(tuple(covalent_radii.tolist()), least=0.01, most=100)  # Å, by atomic number
    free_share: float = number(0.1, least=0, most=10)  # the size of the part that an element learns on its own

    def __post_init__(self) -> None:
        check_by_number(self.radii, "elements.radii")

    def __call__(self, elements: Sequence[int]) -> Tensor:
        """Return the basis functions of these elements, [elements, functions], which are of order one."""
        rows = [
            (period - 1, group - 1, f_count or 0, f_count is not None, self.radii[element], element == 1)
            for element, (period, group, f_count) in zip(elements, map(place_of, elements), strict=True)
        ]
        period, group, f_count, has_f, radius, is_hydrogen = torch.tensor(rows, dtype=torch.float64).split(1, -1)
        period, group = period / (PERIODS - 1), group / (GROUPS - 1)
        bumps = self.groups(group), self.periods(period), has_f * self.f_counts(f_count / F_ELECTRONS)
        trends = 3 * (period - 0.5), 3 * (group - 0.5), 2 * (radius - 1.4)
        return torch.cat([*bumps, *trends, is_hydrogen], -1)  # hydrogen is no alkali metal


@dataclass(frozen=True)
class Chemistry:
    """Holds facts that an element's place in the periodic table hardly tells, by atomic number, for a model file."""

    cohesive_energies: tuple[float, ...] = number(tuple(bonding.COHESIVE_ENERGIES.tolist()), least=0, most=100)
    electronegativities: tuple[float, ...] = number(tuple(bonding.ELECTRONEGATIVITIES.tolist()), least=0, most=100)
    bonds: tuple[float, ...] = number(tuple(bonding.BONDS.tolist()), least=0, most=100)
    valences: tuple[float, ...] = number(tuple(bonding.VALENCES.tolist()), least=0, most=100)

    def __post_init__(self) -> None:
        for name, values in vars(self).items():
            check_by_number(values, f"chemistry.{name}")

    def __call__(self, elements: Sequence[int]) -> Tensor:
        """Return the facts of these elements, [elements, 4], less their usual values and over their usual spreads."""
        facts = torch.tensor(list(vars(self).values()), dtype=torch.float64).T[list(elements)]
        return (facts - facts.new_tensor([4, 1.8, 2.9, 3])) / facts.new_tensor([2.5, 0.8, 0.8, 1.5])


class ElementEmbedding(nn.Module):
    """Maps species [atoms] to [atoms, size] by a linear map of what is `known` of each, plus a small free part."""

    known: Tensor

    def __init__(self, known: Tensor, free_share: float, size: int, role: Role, gain: float) -> None:
        super().__init__()
        self.free_share = free_share
        self.register_buffer("known", known, persistent=False)
        self.shared = Linear(known.shape[1], size, role)
        self.free = nn.Embedding(len(known), size)
        for weight in self.parameters():
            weight.data *= gain

    def forward(self, species: Tensor) -> Tensor:
        return self.shared(self.known[species]) + self.free_share * self.free(species)
