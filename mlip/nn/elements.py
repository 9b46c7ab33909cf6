"""Embed elements smoothly over the periodic table, so that rare ones borrow from others."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from ase.data import covalent_radii
from torch import Tensor, nn

from mlip.config.fields import number
from mlip.core.periodic_table import F_ELECTRONS, GROUPS, PERIODS, check_radii, place_of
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
        check_radii(self.radii, "elements.radii")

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


class ElementEmbedding(nn.Module):
    """Maps species [atoms] to [atoms, size] by a linear map of the basis, plus a small free part."""

    known: Tensor

    def __init__(self, basis: ElementBasis, elements: Sequence[int], size: int, role: Role, gain: float) -> None:
        super().__init__()
        self.free_share = basis.free_share
        self.register_buffer("known", basis(elements), persistent=False)
        self.shared = Linear(self.known.shape[1], size, role)
        self.free = nn.Embedding(len(elements), size)
        for weight in self.parameters():
            weight.data *= gain

    def forward(self, species: Tensor) -> Tensor:
        return self.shared(self.known[species]) + self.free_share * self.free(species)
