"""These layers hold parameters. Each declares its parameters' role, which μP and the optimizers go by."""

import enum

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Role(enum.Enum):
    """Says which sides of a parameter grow with the model's width."""

    TABLE = enum.auto()  # a row for each element
    OFFSETS = enum.auto()  # a table of energies
    INPUT = enum.auto()  # fixed size to width
    HIDDEN = enum.auto()  # width to width
    OUTPUT = enum.auto()  # width to fixed size
    FIXED = enum.auto()  # neither side grows
    BIAS = enum.auto()  # and anything else that is no matrix

    @property
    def is_table(self) -> bool:
        return self in (Role.TABLE, Role.OFFSETS)


class Layer(nn.Module):
    """May have two forms: few operations uncompiled, and few matrix products compiled, where all else is fused."""

    is_traced = False

    def prepare_for_tracing(self) -> None:
        """Switch this layer and all inside it to the form that compiles best."""
        for module in self.modules():
            if isinstance(module, Layer):
                module.is_traced = True


class Linear(Layer):
    """Acts on the last axis. Without a bias it is equivariant on features of any l."""

    def __init__(self, inputs: int, outputs: int, role: Role = Role.HIDDEN, bias: bool = False) -> None:
        super().__init__()
        self.role = role
        self.weight = nn.Parameter(torch.randn(outputs, inputs) * inputs**-0.5)
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        # With few inputs, the products of both passes are up to twice as fast on a CPU in column-major order.
        weight = self.weight.T.contiguous().T if self.role is Role.INPUT and not self.is_traced else self.weight
        return F.linear(x, weight, self.bias)


class Readout(nn.Module):
    """Turns an atom's scalar features into one number.

    Under μP the weights start as large as at the base width, and the output is divided by the width ratio.
    """

    role = Role.OUTPUT

    def __init__(self, inputs: int, width_ratio: float) -> None:
        super().__init__()
        self.multiplier = 1 / width_ratio
        self.weight = nn.Parameter(torch.randn(inputs) * 0.1 * (inputs / width_ratio) ** -0.5)

    def forward(self, x: Tensor) -> Tensor:
        return (x * self.weight).sum(-1) * self.multiplier  # not a matrix product, which autocast would round


def mlp(
    inputs: int, hidden: int, outputs: int, first: Role = Role.HIDDEN, second: Role = Role.HIDDEN, gain: float = 1.0
) -> nn.Module:
    """Return two layers. `gain` scales the output at the start: a residual update learns faster from a small one."""
    layers = Linear(inputs, hidden, first, bias=True), nn.SiLU(), Linear(hidden, outputs, second, bias=True)
    layers[2].weight.data *= gain
    return nn.Sequential(*layers)


def mlp_readout(width: int, width_ratio: float) -> nn.Module:
    return nn.Sequential(Linear(width, width, bias=True), nn.SiLU(), Readout(width, width_ratio))


def parameter_roles(model: nn.Module) -> dict[str, Role]:
    return {
        name: _role(module, parameter)
        for prefix, module in model.named_modules()
        for name, parameter in module.named_parameters(prefix, recurse=False)
    }


def _role(module: nn.Module, parameter: nn.Parameter) -> Role:
    """Return a parameter's role. Nothing says which sides of an ordinary torch layer grow with the width."""
    default = Role.TABLE if isinstance(module, nn.Embedding) else Role.FIXED
    role = Role(getattr(module, "role", default))
    is_matrix_role = role in (Role.INPUT, Role.HIDDEN, Role.FIXED)
    if parameter is getattr(module, "bias", None) or (is_matrix_role and parameter.ndim != 2):
        return Role.BIAS
    return role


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
