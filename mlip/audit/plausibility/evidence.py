"""Weigh what speaks for or against the convention under which a group of frames was read."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mlip.audit.plausibility.groups import Group
from mlip.core.findings import Level
from mlip.core.quantities import ENERGY, FORCES, STRESS
from mlip.readers.units import Convention

WRONG = 9.0  # the cost of a convention that has the other sign, or is far from weak evidence


@dataclass(frozen=True)
class Evidence:
    name: str  # the name of the finding that it leads to
    seen: str
    level: Level  # FAIL if it proves the group's convention wrong; a NOTE can only choose among those of other groups
    cost: Callable[[Convention], float]  # how badly a convention fits it, as a squared number of standard deviations


def by_size(group: Group, name: str, factor: float, sigma: float, seen: str = "", is_proof: bool = False) -> Evidence:
    """Return the evidence that values are `factor` times too large. `sigma` is the error of that in its logarithm."""

    def cost(convention: Convention) -> float:
        squared = (math.log(abs(factor * _CHANGES[name](group, convention))) / sigma) ** 2
        return squared if is_proof else min(squared, WRONG)  # weak evidence may be far off

    return Evidence(name, seen, Level.FAIL if is_proof else Level.NOTE, cost)


def by_sign(group: Group, name: str, factor: float, seen: str = "", is_proof: bool = True) -> Evidence:
    """Return the evidence that values have the wrong sign if `factor` is negative, and the right one otherwise."""

    def cost(convention: Convention) -> float:
        return WRONG * (factor * getattr(convention, name) * getattr(group.convention, name) < 0)

    return Evidence(name, seen, Level.FAIL if is_proof and factor < 0 else Level.NOTE, cost)


def rounded(factor: float, digits: int = 2) -> str:
    return f"{float(f'{factor:.{digits}g}'):,.10g}"


def _typical_volume(group: Group) -> float:
    return float(np.median(group.sample.column("volume"))) or 1.0


# These give the factor by which another convention multiplies what each kind of evidence has measured.
_CHANGES: dict[str, Callable[[Group, Convention], float]] = {
    "length_unit": Group.stretch,
    "energy_unit": lambda group, other: group.factor(ENERGY, other),
    "forces_unit": lambda group, other: group.factor(FORCES, other),
    "force_work": lambda group, other: group.factor(FORCES, other) / group.factor(ENERGY, other),
    "stress_unit": lambda group, other: group.factor(STRESS, other, _typical_volume(group)),
}
