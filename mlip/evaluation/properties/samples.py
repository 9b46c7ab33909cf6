"""Hold a property's values, and the frames from which the data's own value is taken."""

from dataclasses import dataclass

import numpy as np
from ase import Atoms


@dataclass(frozen=True)
class Sample:
    origin: str
    atoms: Atoms
    energy: float | None = None  # eV
    forces: np.ndarray | None = None  # [atoms, 3], eV/Å
    stress: np.ndarray | None = None  # [6], eV/Å³


@dataclass(frozen=True)
class Value:
    """A value is a property by the model and, where the frames give it, by the data.

    Frames are seldom relaxed, so `data` may be of something slightly different than `model` is. `model_as_data` is
    found from the model's predictions just as `data` is from the labels, and these two should agree.
    """

    name: str
    unit: str
    model: float
    data: float | None = None
    model_as_data: float | None = None
    source: str = ""  # where `data` comes from, in words

    @property
    def error(self) -> float:
        """Return the model's error, or 0 where the data gives no value."""
        if self.data is None:
            return 0.0
        return (self.model if self.model_as_data is None else self.model_as_data) - self.data
