"""The other orders, signs and units in which a label may have been written, and how to mend each."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from ase import units

from mlip.data.plausibility.units import STRESS_UNITS
from mlip.data.readers.units import ENERGY_UNITS
from mlip.quantities import DIPOLE, ENERGY, FORCES, STRESS

AXES, VOIGT_NAMES = ("x", "y", "z"), ("xx", "yy", "zz", "yz", "xz", "xy")
TRIANGLES = (("xx", "xy", "xz", "yy", "yz", "zz"), ("xx", "xy", "yy", "xz", "yz", "zz"))  # of the matrix, by rows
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
    words: str  # they follow "fits the model far better"
    mend: str
    order: tuple[int, ...] | None = None  # where each true component is found
    factor: float | tuple[float, ...] = 1.0
    is_virial: bool = False

    def corrected(self, values: np.ndarray, volumes: np.ndarray) -> np.ndarray:
        """Of `values` [rows, components], in frames of these `volumes` [rows]."""
        ordered = values if self.order is None else values[:, self.order]
        return ordered * self.factor / (volumes[:, None] if self.is_virial else 1)

    def touched(self, components: int) -> np.ndarray:
        """[components]: which of them it changes."""
        marks = np.arange(1.0, components + 1)[None]
        return self.corrected(marks, np.array([2.0]))[0] != marks[0]


def _orders(names: Sequence[str], others: Sequence[Sequence[str]]) -> Iterator[Misreading]:
    for written in others:
        if moved := [name for name, there in zip(names, written, strict=True) if name != there]:
            words = f"with {' and '.join(moved)} swapped" if len(moved) == 2 else f"in the order {' '.join(written)}"
            order = tuple(map(written.index, names))
            yield Misreading(words, f"write the components in the order {' '.join(names)}", order)


def _units(sizes: dict[str, float], right: str, sign: float = 1.0, called: str = "") -> Iterator[Misreading]:
    for unit, size in sizes.items():
        yield Misreading(
            f"as {called}{unit}", f"convert to {right}, by a factor of {sign * size:.4g}", factor=sign * size
        )


def _of_stress() -> Iterator[Misreading]:
    yield from _orders(VOIGT_NAMES, [*(VOIGT_NAMES[:3] + one for one in itertools.permutations(VOIGT_NAMES[3:]))])
    yield from _orders(VOIGT_NAMES, TRIANGLES)
    yield Misreading("with the other sign", "change the sign, which is positive in tension", factor=-1.0)
    yield Misreading("with the other sign of yz, xz and xy", "change their sign", factor=(1, 1, 1, -1, -1, -1))
    yield Misreading("as a virial", "give it the key virial, or set data.virial_key", factor=-1.0, is_virial=True)
    yield Misreading("as a virial of the other sign", "divide it by the volume", is_virial=True)
    for unit, size in STRESS_UNITS.items():
        mend = f"multiply it by {size:.5g}, or set data.stress_unit={unit} if all files are so"
        yield Misreading(f"as {unit}", mend, factor=size)
    yield from _units(STRESS_UNITS, STRESS.unit, sign=-1, called="a pressure in ")
    yield from _units({"Hartree/Bohr³": units.Hartree / units.Bohr**3}, STRESS.unit)


_OTHER_AXES = list(_orders(AXES, list(itertools.permutations(AXES))))
_REVERSED = Misreading("with the other sign", "change the sign", factor=-1.0)

MISREADINGS = {
    ENERGY: [_REVERSED, *_units(OTHER_ENERGY_UNITS, ENERGY.unit)],
    FORCES: [
        *_OTHER_AXES,
        Misreading("with the other sign", "change the sign, since forces are minus the gradient", factor=-1.0),
        *_units(FORCE_UNITS, FORCES.unit),
        *_units(FORCE_UNITS, FORCES.unit, sign=-1, called="a gradient in "),
    ],
    STRESS: list(_of_stress()),
    DIPOLE: [*_OTHER_AXES, _REVERSED, *_units(DIPOLE_UNITS, DIPOLE.unit)],
}
