"""Stand-ins for a DFT code, which `learn.calculator` can name."""

import os
import signal
from pathlib import Path
from typing import ClassVar

import numpy as np
from ase.calculators.emt import EMT


class Billed(EMT):
    """Appends a line to `bill` for each calculation that it completes.

    faults: what goes wrong at some calls, counted from 0 in this process: `raise`, `garbage`, or a signal's name.
    """

    def __init__(self, bill, faults=None, zero=0.0):
        super().__init__()
        self.bill, self.zero, self.calls = Path(bill), zero, 0
        self.faults = {int(call): fault for call, fault in (faults or {}).items()}

    def calculate(self, atoms, properties, system_changes):
        fault, self.calls = self.faults.get(self.calls, ""), self.calls + 1
        if fault.startswith("SIG"):
            os.kill(os.getpid(), getattr(signal, fault))
        if fault == "raise":
            raise RuntimeError("SCF did not converge")
        super().calculate(atoms, properties, system_changes)
        shift = self.zero * np.sum(atoms.numbers == 29) + 2 * self.zero * np.sum(atoms.numbers == 79)
        self.results["free_energy"] = self.results["energy"] = self.results["energy"] + shift
        if fault == "garbage":
            self.results["forces"] = np.full((len(atoms), 3), np.nan)
        with self.bill.open("a") as file:
            file.write(f"{np.square(atoms.positions).sum():.5f}\n")


class Mistaken(EMT):
    """Makes the mistakes that `MISTAKES` holds, so that a test can correct it under the same name and options."""

    MISTAKES: ClassVar[dict] = {}  # a factor for a label; `zero` in eV/atom; the stress's `order`; `repeats`

    def calculate(self, atoms, properties, system_changes):
        super().calculate(atoms, ["energy", "forces", "stress"], system_changes)
        self.results = spoilt(self.results, len(atoms), **self.MISTAKES)
        self.results["stress"] = self.results["stress"][self.MISTAKES.get("order", slice(None))]
        if self.MISTAKES.get("repeats"):
            self.results = vars(self).setdefault("first", self.results).copy()


def spoilt(results, atoms, zero=0.0, **factors):
    labels = {name: results[name] * factors.get(name, 1) for name in ("energy", "forces", "stress") if name in results}
    return labels | {"energy": labels["energy"] + zero * atoms}
