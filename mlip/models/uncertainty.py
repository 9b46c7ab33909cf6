"""Estimate how large a model's errors are, from its own descriptors and forces. See docs/learning.md.

It is worked out on the host from a call's results, so it is the same for a compiled model, for tables and in LAMMPS.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from mlip.core.registry import ARCHITECTURES
from mlip.models.spec import ModelSpec

PREFIX = "uncertainty."  # of its tensors in a model file
MOST_FEATURES = 64  # each element has a square matrix of this size
MOST_EXAMPLES = 256  # of an element
MOST_POWER = 4.0
ATOMS_AT_ONCE = 256  # so that their distances from all examples stay in the processor's cache

Array = TypeVar("Array", np.ndarray, Tensor)


def features_of(descriptors: Array) -> Array:
    """Return all of the descriptors, or of a wide model an evenly spaced choice, [atoms, features]."""
    return descriptors[:, :: math.ceil(descriptors.shape[1] / MOST_FEATURES)]


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """An atom's expected force error is its scale times a power of each of its two `signs`. Arrays are in float64."""

    centers: np.ndarray  # [elements, features]: the mean of each element's training atoms
    whitening: np.ndarray  # [elements, features, features]: it gives those atoms a mean square distance near 1
    examples: np.ndarray  # [elements, examples, features]: some of those atoms, whitened
    center_weight: np.ndarray  # [1]
    floors: np.ndarray  # [2]: of the squared distance, and of the force in eV/Å
    powers: np.ndarray  # [2]
    scales: np.ndarray  # [heads, elements], eV/Å
    lengths: np.ndarray  # [heads], Å: a frame's energy error over the sum of its atoms' force errors

    def signs(self, features: np.ndarray, forces: np.ndarray, species: np.ndarray) -> np.ndarray:
        """Return each atom's distance from the training atoms of its element, and the size of its force, [atoms, 2].

        Thanks to the floors neither is ever zero, and the second is 1 where there is no force.
        """
        squares = np.empty(len(species))
        for one in np.flatnonzero(np.bincount(species)).tolist():
            (atoms,) = np.nonzero(species == one)
            for start in range(0, len(atoms), ATOMS_AT_ONCE):
                some = atoms[start : start + ATOMS_AT_ONCE]
                squares[some] = self._squared_distances(features[some], one)
        sizes = np.sqrt(np.einsum("ij,ij->i", forces, forces))
        return np.stack([np.sqrt(squares + self.floors[0]), 1 + sizes / self.floors[1]], 1)

    def _squared_distances(self, features: np.ndarray, species: int) -> np.ndarray:
        """Return the squared Mahalanobis distance from the nearest example plus, at a lower weight, from the center."""
        whitened = (features - self.centers[species]) @ self.whitening[species]
        from_center = np.einsum("ij,ij->i", whitened, whitened)
        # |x - e|² = |x|² - 2 (x·e - |e|²/2), so that one product compares all atoms with all examples.
        closeness = self.examples[species] @ whitened.T
        closeness -= self._half_squares[species][:, None]
        return np.maximum(from_center - 2 * closeness.max(0), 0) + self.center_weight * from_center

    @functools.cached_property
    def _half_squares(self) -> np.ndarray:
        return (self.examples**2).sum(2) / 2

    def of_atoms(
        self, features: np.ndarray, forces: np.ndarray, species: np.ndarray, heads: np.ndarray | int
    ) -> np.ndarray:
        """Return the expected length of each atom's force error, [atoms] in eV/Å."""
        return self.scales[heads, species] * np.exp(np.log(self.signs(features, forces, species)) @ self.powers)

    def of_frames(self, of_atoms: np.ndarray, frame_of_atom: np.ndarray, heads: np.ndarray) -> np.ndarray:
        """Return the expected size of each frame's energy error, [frames] in eV. `heads` is [frames]."""
        return self.lengths[heads] * np.bincount(frame_of_atom, of_atoms, len(heads))

    def tensors(self) -> dict[str, Tensor]:
        return {PREFIX + field.name: torch.from_numpy(getattr(self, field.name)) for field in fields(self)}

    @classmethod
    def read(cls, tensors: Mapping[str, Tensor], spec: ModelSpec) -> "Uncertainty":
        """Return the uncertainty whose `tensors` these are. A ValueError says how they are damaged."""
        elements, heads = len(spec.elements), spec.conditions.head_count
        features = features_of(np.empty((0, spec.width))).shape[1]
        if spec.arguments.name not in ARCHITECTURES.built_in:  # a plugin's descriptors may have another width
            features = min(tensors.get(PREFIX + "centers", torch.empty(0)).numel() // elements, MOST_FEATURES)
        shapes = {"centers": (elements, features), "whitening": (elements, features, features), "floors": (2,)}
        examples = tensors.get(PREFIX + "examples", torch.empty(0)).numel() // max(elements * features, 1)
        shapes |= {"examples": (elements, min(max(examples, 1), MOST_EXAMPLES), features), "center_weight": (1,)}
        shapes |= {"powers": (2,), "scales": (heads, elements), "lengths": (heads,)}
        if {name: tuple(tensor.shape) for name, tensor in tensors.items()} != {PREFIX + n: shapes[n] for n in shapes}:
            raise ValueError("the tensors of its uncertainty do not fit its elements, heads and width")
        for name, tensor in tensors.items():
            if tensor.dtype != torch.float64 or not tensor.isfinite().all():
                raise ValueError(f"its tensor {name} must be of type torch.float64, and hold no NaN or inf")
        found = cls(**{name: tensors[PREFIX + name].numpy() for name in shapes})
        for name in ("center_weight", "floors", "scales", "lengths"):
            if (getattr(found, name) <= 0).any():
                raise ValueError(f"its tensor {PREFIX}{name} must be above 0")
        if not 0 <= found.powers.min() <= found.powers.max() <= MOST_POWER:
            raise ValueError(f"its tensor {PREFIX}powers must be from 0 to {MOST_POWER:g}")
        return found
