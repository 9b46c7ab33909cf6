"""What every reader yields, or raises."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mlip.errors import UserError


@dataclass(frozen=True)
class RawFrame:
    """A frame with its file's own keys and units."""

    numbers: np.ndarray  # [atoms]
    positions: np.ndarray  # [atoms, 3]
    cell: np.ndarray  # [3, 3], lattice vectors as rows
    pbc: np.ndarray  # [3]
    info: dict[str, Any]  # values of the whole frame
    arrays: dict[str, np.ndarray]  # values of each atom
    units: tuple[str, str] = ("eV", "Angstrom")  # of energy and length, by the format or the file
    label_keys: dict[str, str] = field(default_factory=dict)  # where the format names them


class UnfinishedStep(UserError):
    """A DFT code stopped inside its last step; the frames before it are sound."""

    def __init__(self) -> None:
        super().__init__("the output is truncated or empty: the calculation stopped before this step had its results")
