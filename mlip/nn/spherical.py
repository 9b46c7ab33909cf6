"""Work on features up to degree l, stored as [(l + 1)², atoms, channels]: a scalar, a vector's three, and so on.

All have the parity of their harmonics, so products need no tensor-product library: two features are read as
functions on a sphere, multiplied point by point and expanded again (a Gaunt product, arXiv:2401.10216).
"""

import functools

import numpy as np
import torch
from scipy.integrate import lebedev_rule
from scipy.special import sph_harm_y
from torch import Tensor, nn

from mlip.nn.layers import Layer, Linear

# The widest matrices that are copied for each component. Wider ones keep a GPU busy, and FSDP cannot free the copies.
MAX_COPIED = 256


def _real_harmonics(points: np.ndarray, max_l: int) -> np.ndarray:
    """Return the harmonics [points, components] of unit vectors [3, points], each with mean square 1 on the sphere."""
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


class Sphere(Layer):
    """Does the operations that have no weights. Its constants are cast where they are used, for bf16."""

    axes: Tensor
    from_powers: Tensor
    to_grid: Tensor
    from_grid: Tensor
    by_degree: Tensor
    degree_of: Tensor

    def __init__(self, max_l: int) -> None:
        super().__init__()
        self.max_l, self._sizes = max_l, [2 * degree + 1 for degree in range(max_l + 1)]
        for name, values in _constants(max_l).items():
            self.register_buffer(name, torch.tensor(values).contiguous(), persistent=False)

    def harmonics(self, directions: Tensor) -> Tensor:
        """Return the harmonics [..., components] of unit vectors [..., 3], never in less than their own precision."""
        # TF32 leaves float64 alone, in the backward passes too, which a change of the setting here would not reach.
        dtype = torch.float64 if torch.backends.cuda.matmul.fp32_precision == "tf32" else directions.dtype
        with torch.autocast(directions.device.type, enabled=False):
            powers = (1 + directions.to(dtype) @ self.axes.to(dtype)) ** self.max_l
            return (powers @ self.from_powers.to(dtype)).to(directions.dtype)

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        to_grid, from_grid = self.to_grid.to(a.dtype), self.from_grid.to(a.dtype)
        return (from_grid @ ((to_grid @ a.flatten(1)) * (to_grid @ b.flatten(1)))).view(a.shape)

    def product_of_halves(self, both: Tensor) -> Tensor:
        """Return the `product` of `a` and `b` that lie side by side, [components, atoms, 2 * channels]."""
        a, b = (self.to_grid.to(both.dtype) @ both.flatten(1)).unflatten(1, both.shape[1:]).chunk(2, -1)
        return (self.from_grid.to(both.dtype) @ (a * b).flatten(1)).unflatten(1, a.shape[1:])

    def dots(self, a: Tensor, b: Tensor) -> Tensor:
        """Return an invariant dot product for each degree, [degrees, atoms, channels]."""
        if self.is_traced:
            return torch.stack([part.sum(0) * len(part) ** -0.5 for part in (a * b).split(self._sizes)])
        return (self.by_degree.to(a.dtype) @ (a * b).flatten(1)).unflatten(1, a.shape[1:])

    def gate(self, features: Tensor, gates: Tensor) -> Tensor:
        """Multiply each degree by its own invariant, from `gates` [degrees, atoms, channels]."""
        return features * gates.index_select(0, self.degree_of)

    def embed(self, part: Tensor, degree: int) -> Tensor:
        """Return features that are zero but for one degree, [2 * degree + 1, atoms, channels]."""
        return nn.functional.pad(part, (0, 0, 0, 0, degree**2, (self.max_l + 1) ** 2 - (degree + 1) ** 2))


class DegreeLinear(Layer):
    """Mixes channels, with a matrix for each degree."""

    def __init__(self, inputs: int, outputs: int, max_l: int) -> None:
        super().__init__()
        self.outputs = outputs
        self.degrees = nn.ModuleList(Linear(inputs, outputs) for _ in range(max_l + 1))

    def in_one_product(self, features: Tensor, *others: "DegreeLinear") -> Tensor:
        """Mix in one product, with a matrix for each component. The outputs of any `others` follow this layer's own."""
        by_degree = zip(*(layer.parameters() for layer in (self, *others)), strict=True)
        weights = torch.cat([weight for weights in by_degree for weight in weights]).unflatten(
            0, (len(self.degrees), -1)
        )
        degrees = torch.arange(len(weights), device=weights.device)[:, None, None]
        components = torch.arange(len(features), device=weights.device)[:, None, None, None]
        return features @ weights.where((degrees**2 <= components) & (components < (degrees + 1) ** 2), 0).sum(1).mT

    @property
    def is_one_product(self) -> bool:
        first = self.degrees[0]  # LoRA acts in its forward
        return self.is_traced and not hasattr(first, "adapter") and self.outputs <= MAX_COPIED

    def forward(self, features: Tensor) -> Tensor:
        if self.is_one_product:
            return self.in_one_product(features)
        components, atoms = features.shape[:2]
        rows = features.flatten(0, 1).split([(2 * degree + 1) * atoms for degree in range(len(self.degrees))])
        mixed = torch.cat([linear(part) for linear, part in zip(self.degrees, rows, strict=True)])
        return mixed.unflatten(0, (components, atoms))
