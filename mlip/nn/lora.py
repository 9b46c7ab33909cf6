"""Add low-rank adapters (Hu et al., arXiv:2106.09685). They mix channels only, so a model stays equivariant."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mlip.nn.layers import Linear, Role


class Adapter(nn.Module):
    """An adapter is a module of its own, so that FSDP can keep it in another unit than the frozen weight beside it."""

    role = Role.FIXED

    def __init__(self, weight: Tensor, rank: int) -> None:
        super().__init__()
        outputs, inputs = weight.shape
        rank = min(rank, inputs, outputs)
        self.down = nn.Parameter((torch.randn(rank, inputs) * inputs**-0.5).to(weight.dtype))
        self.up = nn.Parameter(weight.new_zeros(outputs, rank))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(F.linear(x, self.down), self.up)


def add_adapters(model: nn.Module, rank: int) -> None:
    for module in list(model.modules()):
        if type(module) in (Linear, nn.Linear):
            module.adapter = Adapter(module.get_parameter("weight"), rank)
            module.register_forward_hook(_add_adapter)


def _add_adapter(module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output + module.get_submodule("adapter")(*inputs)


def merge_adapters(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the weights of the ordinary model that computes the same."""
    merged = dict(weights)
    for name in weights:
        if name.endswith(".adapter.up"):
            layer = name.removesuffix(".adapter.up")
            change = merged.pop(name) @ merged.pop(f"{layer}.adapter.down")
            merged[f"{layer}.weight"] = merged[f"{layer}.weight"].to(change.dtype) + change
    return merged
