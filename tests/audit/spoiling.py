"""Mistakes of unit, sign and order as converters make them, and the pasting of the overrides that mend them."""

import dataclasses
import shlex

import numpy as np
import pytest
from ase import units
from ase.calculators.singlepoint import SinglePointCalculator

from mlip.config.overrides import compose_data
from tests.data.samples import labelled
from tests.paths import ROOT

PUBLIC = ROOT.parent / "shared/datasets"
needs_public_sets = pytest.mark.skipif(not PUBLIC.is_dir(), reason="the public data sets are not beside the checkout")

KCAL, KJ = units.kcal / units.mol, units.kJ / units.mol


@dataclasses.dataclass(frozen=True)
class Mistake:
    """The sizes, in eV and Å, of the units in which a file gives each quantity. A negative one turns the sign."""

    energy: float = 1.0
    length: float = 1.0
    forces: float | None = None  # None follows from energy and length
    stress: float | None = None
    order: tuple[int, ...] = (0, 1, 2, 3, 4, 5)
    times_volume: bool = False

    @property
    def needs_stress(self):
        return dataclasses.replace(self, stress=None, order=Mistake.order, times_volume=False) == Mistake()

    def made_in(self, atoms):
        results, copy = dict(atoms.calc.results), atoms.copy()
        copy.positions /= self.length
        copy.cell /= self.length
        sizes = {
            "energy": self.energy,
            "free_energy": self.energy,
            "forces": self.forces or self.energy / self.length,
            "stress": self.stress or self.energy / self.length**3,
            "dipole": self.length,
        }
        if "stress" in results:
            results["stress"] = results["stress"][list(self.order)] * (atoms.get_volume() if self.times_volume else 1)
        copy.calc = SinglePointCalculator(copy, **{name: value / sizes.get(name, 1) for name, value in results.items()})
        return copy


MISTAKES = {
    "gradients": Mistake(forces=-1),
    "kcal/mol": Mistake(KCAL),
    "kJ/mol": Mistake(KJ),
    "Hartree and Å": Mistake(units.Hartree),
    "Hartree, with forces per Bohr": Mistake(units.Hartree, forces=units.Hartree / units.Bohr),
    "Hartree, with gradients per Bohr": Mistake(units.Hartree, forces=-units.Hartree / units.Bohr),
    "atomic units": Mistake(units.Hartree, units.Bohr),
    "Bohr": Mistake(length=units.Bohr),
    "only the energy in Hartree": Mistake(units.Hartree, forces=1, stress=1),
    "only the forces in Hartree/Bohr": Mistake(forces=units.Hartree / units.Bohr),
    "pressure": Mistake(stress=-1),
    "GPa": Mistake(stress=units.GPa),
    "kbar": Mistake(stress=units.GPa / 10),
    "pressure in kbar": Mistake(stress=-units.GPa / 10),
    "Hartree/Bohr³": Mistake(stress=units.Hartree / units.Bohr**3),
    "virial": Mistake(stress=-1, times_volume=True),
    "yz and xz swapped": Mistake(order=(0, 1, 2, 4, 3, 5)),
    "LAMMPS's order": Mistake(order=(0, 1, 2, 5, 4, 3)),
    "VASP's order, sign and unit": Mistake(stress=-units.GPa / 10, order=(0, 1, 2, 5, 3, 4)),
    "a triangle by rows": Mistake(order=(0, 5, 4, 1, 3, 2)),
}


def changed(frames, length=1.0, **factors):
    """Return copies whose positions and labels are multiplied by these factors."""
    copies = [atoms.copy() for atoms in frames]
    for copy in copies:
        copy.positions *= length
    return [
        labelled(copy, **{label: value * factors.get(label, 1) for label, value in atoms.calc.results.items()})
        for atoms, copy in zip(frames, copies, strict=True)
    ]


def pasted(message):
    """The words that a shell makes of a refusal's last line."""
    return shlex.split(message.splitlines()[-1]) if "To mend it, add:" in message else []


def as_settings(words):
    return {key.removeprefix("data."): value for key, value in compose_data(list(words)).values.items()}


def differences(frames, clean):
    """The names of the columns in which two readings of the same frames differ."""
    squared = {"force_squares": 1e-6, "push": 1e-3}
    return [
        name
        for name in ("energy", "force_squares", "push", "stress", "cell", "shortest")
        if not np.allclose(frames.column(name), clean.column(name), rtol=1e-3, atol=squared.get(name, 1e-5))
        and not (name == "push" and np.vdot(frames.column(name), clean.column(name)) > 0)
    ]
