"""A calculator with a time limit, and relaxations with it."""

import time
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.calculator import BaseCalculator, Calculator, all_changes

MOST_STEPS = 300
LARGEST_FOR_BFGS = 250  # atoms: one of its steps takes a time cubic in their number


class Unfinished(Exception):
    """The message says why."""


class BlewUp(Exception):
    """The potential gave NaN or infinity."""


class Probe(Calculator):
    """Passes structures on to `calculator` for so many `seconds`, each with the same `info`."""

    implemented_properties = ["energy", "free_energy", "forces", "stress"]  # noqa: RUF012

    def __init__(self, calculator: BaseCalculator, seconds: float, info: dict[str, Any]) -> None:
        super().__init__()
        self.calculator, self.deadline, self.info = calculator, time.monotonic() + seconds, info

    def check_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise Unfinished("time ran out")

    def calculate(self, atoms: Any = None, properties: Any = ("energy",), system_changes: Any = all_changes) -> None:
        self.check_time()
        super().calculate(atoms, properties, system_changes)
        structure = atoms.copy()
        structure.info = dict(self.info)
        for name in properties:
            value = self.calculator.get_property("energy" if name == "free_energy" else name, structure)
            if not np.isfinite(value).all():
                raise BlewUp
            self.results[name] = value


def relaxed(atoms: Atoms, calculator: BaseCalculator, fmax: float, with_cell: bool = False) -> Atoms:
    """A copy, with the calculator. `fmax` is in eV/Å."""
    from ase.filters import FrechetCellFilter  # slow to import
    from ase.optimize import BFGS, LBFGS

    atoms = atoms.copy()
    atoms.calc = calculator
    optimizer = BFGS if len(atoms) <= LARGEST_FOR_BFGS else LBFGS
    moved: Any = FrechetCellFilter(atoms, exp_cell_factor=max(len(atoms), 10)) if with_cell else atoms
    if not optimizer(moved, logfile=None).run(fmax=fmax, steps=MOST_STEPS):
        raise Unfinished(f"a relaxation had not converged in {MOST_STEPS} steps")
    return atoms


def nudged(atoms: Atoms, distance: float = 0.02) -> Atoms:
    """A copy that is off any saddle point on which its symmetry would hold it. `distance` is in Å."""
    atoms = atoms.copy()
    atoms.rattle(distance, seed=0)
    return atoms
