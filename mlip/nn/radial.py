"""These are functions of an edge's length, given as a fraction of the cutoff. A model file records their fields."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from mlip.config.fields import REQUIRED, number

MAX_FUNCTIONS = 1024  # in a basis


@dataclass(frozen=True)
class Envelope:
    """Computes (1 − x^power)^order from x²: 1 at the centre, zero with zero slope at the cutoff, and zero beyond."""

    power: float = number(4.0, above=0, most=64)
    order: float = number(2.0, above=0, most=64)

    def __call__(self, squared_fractions: Tensor) -> Tensor:
        return (1 - squared_fractions ** (self.power / 2)).relu() ** self.order

    @property
    def is_polynomial(self) -> bool:
        """Return whether it could go on smoothly beyond the cutoff, as the native engine's tables need."""
        return self.order % 1 == 0


@dataclass(frozen=True)
class BesselBasis:
    """Expands x [..., 1] in sin(nπx) / x (Gasteiger et al., arXiv:2003.03123), to [..., count] of order one."""

    count: int = number(REQUIRED, least=1, most=MAX_FUNCTIONS)
    scale: float = number(0.75, above=0, most=10)
    # Higher ones start small, so that training finds a smooth curve before a detailed one.
    full_orders: float = number(3.0, above=0, most=MAX_FUNCTIONS)

    def __call__(self, fractions: Tensor) -> Tensor:
        orders, sizes = self.sizes(fractions)
        return torch.sin(fractions * (orders * math.pi)) / fractions * sizes

    def sizes(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """Return each function's order and its size."""
        orders = torch.arange(1, self.count + 1, dtype=like.dtype, device=like.device)
        return orders, self.scale * (self.full_orders / orders).clamp(max=1).square()


@dataclass(frozen=True)
class ContactBasis:
    """Expands a length over the sum of two covalent radii, [..., 1], to [..., count], alike for all elements.

    The functions are cosines of a Gaussian, so they are finest around a bond's length and flat far beyond it.
    """

    count: int = number(REQUIRED, least=1, most=MAX_FUNCTIONS)
    rate: float = number(0.7, above=0, most=100)
    full_orders: float = number(2.0, above=0, most=MAX_FUNCTIONS)  # as in `BesselBasis`

    def __call__(self, ratios: Tensor) -> Tensor:
        orders, sizes = self.sizes(ratios)
        return torch.cos(torch.exp(-self.rate * ratios.square()) * (orders * math.pi)) * sizes

    def sizes(self, like: Tensor) -> tuple[Tensor, Tensor]:
        orders = torch.arange(1, self.count + 1, dtype=like.dtype, device=like.device)
        return orders, (self.full_orders / orders).clamp(max=1)


@dataclass(frozen=True)
class GaussianBasis:
    """Expands x [..., 1] in Gaussians that are spread evenly up to the cutoff, to [..., count]."""

    count: int = number(REQUIRED, least=1, most=MAX_FUNCTIONS)
    spread: float = number(1.0, least=0.01, most=100)  # the standard deviation, over the distance between two centres

    def __call__(self, fractions: Tensor) -> Tensor:
        centers = torch.linspace(0, 1, self.count, dtype=fractions.dtype, device=fractions.device)
        return torch.exp(-0.5 * ((fractions - centers) * ((self.count - 1) / self.spread)).square())
