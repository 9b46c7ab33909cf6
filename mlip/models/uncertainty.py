"""How large a model's errors are expected to be, from its own descriptors and forces. See docs/uncertainty.md.

It is worked out on the host from a call's results, so it is the same for a compiled model, for tables and in LAMMPS.
"""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from mlip.models.backbone import ModelSpec

FORCES_UNCERTAINTY, ENERGY_UNCERTAINTY = "forces_uncertainty", "energy_uncertainty"
PREFIX = "uncertainty."  # of its tensors in a model file
MOST_FEATURES = 64  # each element has a square matrix of this size

Array = TypeVar("Array", np.ndarray, Tensor)


def features_of(descriptors: Array) -> Array:
    """[atoms, features]: all of the descriptors, or of a wide model an evenly spaced choice."""
    return descriptors[:, :: math.ceil(descriptors.shape[1] / MOST_FEATURES)]


@dataclass(frozen=True)
class Uncertainty:
    """An atom's force error is `scale * distance ** powers[0] * (force + force_floor) ** powers[1]`.

    The distance is Mahalanobis's, from the training atoms of its element. All arrays are in float64.
    """

    centers: np.ndarray  # [elements, features]
    whitening: np.ndarray  # [elements, features, features]: it takes the training atoms to a mean distance near 1
    scales: np.ndarray  # [heads, elements], eV/Å
    powers: np.ndarray  # [2]
    force_floor: np.ndarray  # [1], eV/Å
    lengths: np.ndarray  # [heads], Å: a frame's energy error over the sum of its atoms' force errors

    def distances(self, features: np.ndarray, species: np.ndarray) -> np.ndarray:
        """[atoms]"""
        squares = np.empty(len(species))
        for one in np.flatnonzero(np.bincount(species)):
            whitened = (features[species == one] - self.centers[one]) @ self.whitening[one]
            squares[species == one] = np.einsum("ij,ij->i", whitened, whitened)
        return np.sqrt(squares + 0.1)

    def of_atoms(
        self, features: np.ndarray, forces: np.ndarray, species: np.ndarray, heads: np.ndarray | int
    ) -> np.ndarray:
        """[atoms], eV/Å: the expected length of each one's force error."""
        strengths = np.sqrt(np.einsum("ij,ij->i", forces, forces)) + self.force_floor
        growth = self.distances(features, species) ** self.powers[0] * strengths ** self.powers[1]
        return self.scales[heads, species] * growth

    def tensors(self) -> dict[str, Tensor]:
        return {PREFIX + name: torch.from_numpy(values) for name, values in vars(self).items()}

    @classmethod
    def read(cls, tensors: Mapping[str, Tensor], spec: ModelSpec) -> "Uncertainty":
        """The reverse of `tensors`. A ValueError says how they are damaged."""
        return cls(**{field.name: tensors[PREFIX + field.name].numpy() for field in dataclasses.fields(cls)})
