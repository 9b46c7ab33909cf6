"""Features up to degree l, stored as [(l + 1)², atoms, channels]: a scalar, three vector components, and so on.

All have the parity of their harmonics, so products need no tensor-product library: two features are read as
functions on a sphere, multiplied point by point and expanded again (a Gaunt product, arXiv:2401.10216).
"""

import functools

import numpy as np
import torch
from scipy.integrate import lebedev_rule
from scipy.special import sph_harm_y
from torch import Tensor, nn

from mlip.nn.layers import Linear


def _real_harmonics(points: np.ndarray, max_l: int) -> np.ndarray:
    """Unit vectors [3, points] to [points, components], each with mean square 1 on the sphere."""
    polar, azimuth = np.arccos(points[2]), np.arctan2(points[1], points[0])
    columns = []
    for degree in range(max_l + 1):
        for order in range(-degree, degree + 1):
            value = sph_harm_y(degree, abs(order), polar, azimuth) * np.sqrt(8 * np.pi if order else 4 * np.pi)
            columns.append(value.imag if order < 0 else value.real)
    return np.stack(columns, -1)


@functools.cache
def _constants(max_l: int) -> dict[str, np.ndarray]:
    grid, weights = lebedev_rule(3 * max_l // 2 * 2 + 1)  # exact for the product of three features
    to_grid = _real_harmonics(grid, max_l)
    # Over enough axes p, the powers (1 + p·u)^l span the harmonics of u up to degree l.
    axes = lebedev_rule(2 * max_l + 1)[0]
    degree_of = np.repeat(np.arange(max_l + 1), 2 * np.arange(max_l + 1) + 1)
    membership = np.eye(max_l + 1)[:, degree_of]
    return {
        "axes": axes,
        "from_powers": np.linalg.pinv((1 + grid.T @ axes) ** max_l, rcond=1e-10) @ to_grid,
        "to_grid": to_grid,
        "from_grid": to_grid.T * weights / weights.sum() / (max_l + 1),
        "by_degree": membership / np.sqrt(membership.sum(1, keepdims=True)),
        "degree_of": degree_of,
    }


class Sphere(nn.Module):
    """The operations that have no weights. Its constants are cast where they are used, for bf16."""

    axes: Tensor
    from_powers: Tensor
    to_grid: Tensor
    from_grid: Tensor
    by_degree: Tensor
    degree_of: Tensor

    def __init__(self, max_l: int) -> None:
        super().__init__()
        self.max_l = max_l
        for name, values in _constants(max_l).items():
            self.register_buffer(name, torch.tensor(values).contiguous(), persistent=False)

    def harmonics(self, directions: Tensor) -> Tensor:
        """Unit vectors [..., 3] to [..., components], never in less than their own precision."""
        with torch.autocast(directions.device.type, enabled=False):
            powers = (1 + directions @ self.axes.to(directions.dtype)) ** self.max_l
            return powers @ self.from_powers.to(directions.dtype)

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        to_grid, from_grid = self.to_grid.to(a.dtype), self.from_grid.to(a.dtype)
        return (from_grid @ ((to_grid @ a.flatten(1)) * (to_grid @ b.flatten(1)))).view(a.shape)

    def dots(self, a: Tensor, b: Tensor) -> Tensor:
        """[degrees, atoms, channels]: an invariant for each degree."""
        return (self.by_degree.to(a.dtype) @ (a * b).flatten(1)).unflatten(1, a.shape[1:])

    def gate(self, features: Tensor, gates: Tensor) -> Tensor:
        """Multiply each degree by its own invariant, from `gates` [degrees, atoms, channels]."""
        return features * gates.index_select(0, self.degree_of)

    def embed(self, part: Tensor, degree: int) -> Tensor:
        """Features that are zero but for one degree, [2 * degree + 1, atoms, channels]."""
        return nn.functional.pad(part, (0, 0, 0, 0, degree**2, (self.max_l + 1) ** 2 - (degree + 1) ** 2))


class DegreeLinear(nn.Module):
    """Mixes channels, with a matrix for each degree."""

    def __init__(self, inputs: int, outputs: int, max_l: int) -> None:
        super().__init__()
        self.degrees = nn.ModuleList(Linear(inputs, outputs) for _ in range(max_l + 1))
        self.membership: Tensor | None = None  # [components, degrees, 1, 1]

    def use_one_product(self) -> None:
        """With a matrix for each component. Compiled, that saves a quarter of the default model's kernels."""
        if not any(hasattr(linear, "adapter") for linear in self.degrees):  # LoRA acts in the layers' own forward
            is_member = torch.from_numpy(_constants(len(self.degrees) - 1)["by_degree"] > 0)
            self.membership = is_member.T[..., None, None].to(next(self.parameters()))

    def forward(self, features: Tensor) -> Tensor:
        if self.membership is not None:
            return features @ (self.membership * torch.stack([*self.parameters()])).sum(1).mT
        components, atoms = features.shape[:2]
        rows = features.flatten(0, 1).split([(2 * degree + 1) * atoms for degree in range(len(self.degrees))])
        mixed = torch.cat([linear(part) for linear, part in zip(self.degrees, rows, strict=True)])
        return mixed.unflatten(0, (components, atoms))
