"""List the other orders, signs and units in which a label may have been written, and the settings that read each."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from ase import units

from mlip.audit.plausibility.groups import Group
from mlip.audit.plausibility.stresses import STRESS_ORDERS
from mlip.config import schema
from mlip.config.schema import VOIGT_NAMES
from mlip.core.quantities import DIPOLE, ENERGY, FORCES, STRESS, Quantity
from mlip.readers.units import ENERGY_UNITS, PRESSURE_UNITS, Convention

AXES = ("x", "y", "z")
STRESS_UNITS = {name: PRESSURE_UNITS[name] for name in ("GPa", "kbar", "bar")}
OTHER_ENERGY_UNITS = {name: ENERGY_UNITS[name] for name in ("Hartree", "Rydberg", "kcal/mol", "kJ/mol")}
FORCE_UNITS = {
    "Hartree/Bohr": units.Hartree / units.Bohr,
    "Hartree/Å or Rydberg/Bohr": units.Hartree,  # too alike for a model to tell
    "kcal/mol/Å": ENERGY_UNITS["kcal/mol"],
    "kJ/mol/Å": ENERGY_UNITS["kJ/mol"],
}
DIPOLE_UNITS = {"Debye": units.Debye, "e·Bohr": units.Bohr}


@dataclass(frozen=True)
class Misreading:
    words: str  # the words that follow "fits the model far better" in a finding
    order: tuple[int, ...] | None = None  # where each true component is found
    factor: float | tuple[float, ...] = 1.0
    is_virial: bool = False

    @property
    def kind(self) -> str:
        return "order" if self.order else "unit" if self.is_virial or np.any(np.abs(self.factor) != 1) else "sign"

    def corrected(self, values: np.ndarray, volumes: np.ndarray) -> np.ndarray:
        """Return `values`, `[rows, components]`, with the misreading undone. `volumes` has each row's cell volume."""
        ordered = values if self.order is None else values[:, self.order]
        return ordered * self.factor / (volumes[:, None] if self.is_virial else 1)

    def touched(self, components: int) -> np.ndarray:
        """Return a mask of the components that the correction changes."""
        marks = np.arange(1.0, components + 1)[None]
        return self.corrected(marks, np.array([2.0]))[0] != marks[0]


def _orders(names: Sequence[str], others: Sequence[Sequence[str]]) -> Iterator[Misreading]:
    for written in others:
        if moved := [name for name, there in zip(names, written, strict=True) if name != there]:
            words = f"with {' and '.join(moved)} swapped" if len(moved) == 2 else f"in the order {' '.join(written)}"
            yield Misreading(words, tuple(map(written.index, names)))


def _units(sizes: dict[str, float], sign: float = 1.0, called: str = "") -> Iterator[Misreading]:
    return (Misreading(f"as {called}{unit}", factor=sign * size) for unit, size in sizes.items())


_OTHER_AXES = list(_orders(AXES, list(itertools.permutations(AXES))))
_REVERSED = Misreading("with the other sign", factor=-1.0)

MISREADINGS = {
    ENERGY: [_REVERSED, *_units(OTHER_ENERGY_UNITS)],
    FORCES: [*_OTHER_AXES, _REVERSED, *_units(FORCE_UNITS), *_units(FORCE_UNITS, -1, "a gradient in ")],
    STRESS: [
        *_orders(VOIGT_NAMES, STRESS_ORDERS),
        _REVERSED,
        Misreading("with the other sign of yz, xz and xy", factor=(1, 1, 1, -1, -1, -1)),
        Misreading("as a virial", factor=-1.0, is_virial=True),
        Misreading("as a virial of the other sign", is_virial=True),
        *_units(STRESS_UNITS | {"Hartree/Bohr³": units.Hartree / units.Bohr**3}),
        *_units(STRESS_UNITS, -1, "a pressure in "),
    ],
    DIPOLE: [*_OTHER_AXES, _REVERSED, *_units(DIPOLE_UNITS)],
}


def _signed(name: str, choices: Sequence[str]) -> list[dict[str, Any]]:
    return [{f"{name}_unit": unit, f"{name}_sign": sign} for unit in (None, *choices) for sign in (1, -1)]


# These settings scale each label. The energy's come first, since the other labels follow its unit.
_SETTINGS: dict[Quantity, list[dict[str, Any]]] = {
    ENERGY: [{"energy_unit": unit} for unit in schema.ENERGIES],
    FORCES: _signed("forces", schema.FORCE_UNITS),
    STRESS: _signed("stress", schema.STRESS_UNITS),
    DIPOLE: [{"dipole_unit": unit} for unit in schema.DIPOLE_UNITS],
}
_ANY_VOLUME = 1234.5  # Å³


def convention_for(group: Group, misreadings: Mapping[Quantity, Misreading]) -> Convention:
    """Return the convention that undoes these misreadings of a group, as far as there are settings for them."""
    convention = group.convention
    for label, settings in _SETTINGS.items():
        way = misreadings.get(label, Misreading(""))
        if label is STRESS and way.order:
            orders = itertools.permutations(VOIGT_NAMES)
            order = next(one for one in orders if tuple(group.stress_places(one)) == way.order)
            convention = replace(convention, stress_order=order)
        if isinstance(way.factor, float) and group.members.has(label.name).any():
            wanted = way.factor / (_ANY_VOLUME if way.is_virial else 1)
            for tried in [replace(convention, **one) for one in ({}, *settings)]:
                if math.isclose(group.factor(label, tried, _ANY_VOLUME), wanted, rel_tol=0.01):
                    convention = tried
                    break
    return convention
