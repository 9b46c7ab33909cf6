"""Stand-ins for a DFT code, which `learn.calculator` can name."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
from ase.calculators.emt import EMT


class Billed(EMT):
    """Appends a line to `bill` for each calculation that it completes.

    faults: what goes wrong at some calls, counted from 0 over all commands: `raise`, `garbage`, `unconverged`, `crash`,
    `hang`, or the name of a signal for the loop.
    """

    def __init__(self, bill, faults=None, zero=0.0):
        super().__init__()
        self.bill, self.zero = Path(bill), zero
        self.faults = {int(call): fault for call, fault in (faults or {}).items()}

    def calculate(self, atoms, properties, system_changes):
        with self.bill.with_name("calls").open("a") as calls:
            fault = self.faults.get(calls.tell(), "")
            calls.write(".")
        if fault == "hang" or fault.startswith("SIG"):
            with subprocess.Popen(["sleep", "100"]) as program:
                self.bill.with_name("program").write_text(str(program.pid))
                if fault != "hang":
                    os.kill(os.getppid(), getattr(signal, fault))
        if fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "raise":
            raise RuntimeError("SCF did not converge")
        super().calculate(atoms, properties, system_changes)
        shift = self.zero * np.sum(atoms.numbers == 29) + 2 * self.zero * np.sum(atoms.numbers == 79)
        self.results["free_energy"] = self.results["energy"] = self.results["energy"] + shift
        self.converged = fault != "unconverged"
        if fault == "garbage":
            self.results["forces"] = np.full((len(atoms), 3), np.nan)
        with self.bill.open("a") as file:
            file.write(f"{np.square(atoms.positions).sum():.5f}\n")


class Telling(EMT):
    """Writes what it was given into `told.json` in the working directory, and first copies any `output` there."""

    def __init__(self, kpts=None, meeting=None, output=None):
        super().__init__()
        self.kpts, self.meeting, self.output = kpts, meeting and Path(meeting), output and Path(output)

    def calculate(self, atoms, properties, system_changes):
        if self.output:
            Path(self.output.name).write_bytes(self.output.read_bytes())
        if self.meeting:  # it goes on only when a second process has come
            (self.meeting / str(os.getpid())).touch()
            while len(list(self.meeting.iterdir())) < 2:
                time.sleep(0.01)
        told = {name: values.tolist() for name, values in atoms.arrays.items()}
        Path("told.json").write_text(json.dumps(told | {"kpts": self.kpts, "directory": str(self.directory)}))
        super().calculate(atoms, properties, system_changes)


class Mistaken(EMT):
    """Makes the mistakes in $MISTAKES, so that a test can correct it under the same name and options.

    They are a factor for a label, a `zero` in eV/atom, the stress's `order`, or `repeats`.
    """

    def calculate(self, atoms, properties, system_changes):
        super().calculate(atoms, ["energy", "forces", "stress"], system_changes)
        mistakes = json.loads(os.environ["MISTAKES"])
        self.results = spoilt(self.results, len(atoms), **mistakes)
        self.results["stress"] = self.results["stress"][mistakes.get("order", slice(None))]
        if mistakes.get("repeats"):
            self.results = vars(self).setdefault("first", self.results).copy()


def spoilt(results, atoms, zero=0.0, **factors):
    labels = {name: results[name] * factors.get(name, 1) for name in ("energy", "forces", "stress") if name in results}
    return labels | {"energy": labels["energy"] + zero * atoms}
