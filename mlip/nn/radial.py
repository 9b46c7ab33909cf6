"""Functions of an edge's length, given as a fraction of the cutoff. Their fields are recorded in a model file."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Envelope:
    """(1 − x^power)^order, from x²: 1 at the centre, zero with zero slope at the cutoff, and exactly zero beyond."""

    power: float = 4.0
    order: float = 2.0

    def __call__(self, squared_fractions: Tensor) -> Tensor:
        return (1 - squared_fractions ** (self.power / 2)).relu() ** self.order


@dataclass(frozen=True)
class BesselBasis:
    """[..., 1] to [..., count]: sin(nπx) / x (Gasteiger et al., arXiv:2003.03123), with values of order one."""

    count: int
    scale: float = 0.75
    full_orders: float = 3.0  # higher ones start small, so that training finds a smooth curve before a detailed one

    def __call__(self, fractions: Tensor) -> Tensor:
        orders = torch.arange(1, self.count + 1, dtype=fractions.dtype, device=fractions.device)
        sizes = self.scale * (self.full_orders / orders).clamp(max=1).square()
        return torch.sin(fractions * (orders * math.pi)) / fractions * sizes


@dataclass(frozen=True)
class GaussianBasis:
    """[..., 1] to [..., count]: Gaussians spread evenly up to the cutoff."""

    count: int
    spread: float = 1.0  # the standard deviation, over the distance between two centres

    def __call__(self, fractions: Tensor) -> Tensor:
        centers = torch.linspace(0, 1, self.count, dtype=fractions.dtype, device=fractions.device)
        return torch.exp(-0.5 * ((fractions - centers) * ((self.count - 1) / self.spread)).square())
