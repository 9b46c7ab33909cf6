"""One entrant's calculator, in the entrant's environment. Answers each line of JSON on stdin with one on stdout.

python -m benchmarks.peers.race.worker ENVIRONMENT MODEL
"""

import json
import os
import sys
import time

import ase.io
import numpy as np
from ase import units
from ase.calculators.calculator import Calculator
from ase.md.verlet import VelocityVerlet

WARMUP_STEPS = 3


def open_calculator(environment: str, model: str) -> Calculator:
    if environment == "nep":
        from nep_adapters.ase import NepAseCalculator

        return NepAseCalculator(model, backend="cpu")
    if environment == "symmetrix":
        from symmetrix import Symmetrix

        return Symmetrix(model, dtype="float32", execution_profile="speed")
    import mlip

    mlip.keep_freed_memory()
    return mlip.MLIPCalculator(model, device="cpu")


class Worker:
    """Each structure has a calculator of its own, so that its neighbour list lasts from turn to turn."""

    def __init__(self, environment: str, model: str) -> None:
        self.environment, self.model = environment, model
        self.runs: list[VelocityVerlet] = []

    def force_mae(self, path: str) -> float:
        calculator = open_calculator(self.environment, self.model)
        errors = [calculator.get_forces(atoms) - atoms.get_forces() for atoms in ase.io.iread(path)]
        return float(np.abs(np.concatenate(errors)).mean())

    def start(self, path: str, femtoseconds: float) -> None:
        for atoms in ase.io.read(path, ":"):
            atoms.calc = open_calculator(self.environment, self.model)
            self.runs.append(VelocityVerlet(atoms, femtoseconds * units.fs))
            self.turn(len(self.runs) - 1, WARMUP_STEPS)

    def turn(self, index: int, steps: int) -> float:
        """The mean seconds of a step."""
        dynamics = self.runs[index]
        forces, started = dynamics.atoms.get_forces(), time.perf_counter()
        for _ in range(steps):
            forces = dynamics.step(forces)
        seconds = (time.perf_counter() - started) / steps
        if missing := {"energy", "forces", "stress"} - set(dynamics.atoms.calc.results):
            raise SystemExit(f"The timed calls did not compute {', '.join(sorted(missing))}.")
        if not np.isfinite(forces).all():
            raise SystemExit("The dynamics blew up.")
        return seconds


def main() -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a peer prints is not an answer
    worker = Worker(*sys.argv[1:])
    for method, *arguments in map(json.loads, sys.stdin):
        print(json.dumps(getattr(worker, method)(*arguments)), file=answers, flush=True)


if __name__ == "__main__":
    main()
