"""Tell a network a frame's head, charge and spin."""

import torch
from torch import Tensor, nn

from mlip.nn.layers import Role


class Conditioning(nn.Module):
    """Turns the weights [frames, knots] of `Conditions.knots` into a vector [frames, width] that atoms start with."""

    role = Role.TABLE

    def __init__(self, knots: int, width: int) -> None:
        super().__init__()
        self.table = nn.Parameter(0.3 * torch.randn(knots, width))

    def forward(self, weights: Tensor) -> Tensor:
        return (weights.to(self.table.dtype)[:, :, None] * self.table).sum(1)  # not a product that TF32 would round


def conditioned(scalars: Tensor, conditions: Tensor | None) -> Tensor:
    return scalars if conditions is None else scalars + conditions
