"""Put a time limit on a calculator, and relax structures with it."""

import time
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.calculator import BaseCalculator, Calculator, all_changes

MOST_STEPS = 300
LARGEST_FOR_BFGS = 250  # atoms: one of its steps takes a time cubic in their number


class Unfinished(Exception):
    """A calculation ran out of time or of steps. The message says which."""


class BlewUp(Exception):
    """The potential gave NaN or infinity."""


class Probe(Calculator):
    """A probe passes structures on to `calculator`, each with the same `info`, until its `seconds` are over."""

    def __init__(self, calculator: BaseCalculator, seconds: float, info: dict[str, Any]) -> None:
        super().__init__()
        self.calculator, self.deadline, self.info = calculator, time.monotonic() + seconds, info
        self.implemented_properties = [*calculator.implemented_properties, "free_energy"]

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
    """Return a relaxed copy that keeps the calculator. `fmax` is in eV/Å."""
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
    """Return a copy rattled by `distance` Å, so that symmetry cannot hold it on a saddle point."""
    atoms = atoms.copy()
    atoms.rattle(distance, seed=0)
    return atoms
