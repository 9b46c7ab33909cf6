"""Stand-ins for a DFT code, which `learn.calculator` can name."""

import os
import signal
from pathlib import Path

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
