"""What the long-range term adds to a call of the calculator: python -m benchmarks.electrostatics FILE

FILE's first frame is timed as it is, and repeated twice along each side. Untrained models cost the same.
"""

import statistics
import sys
import time

import ase.io
from ase import Atoms

from mlip import MLIPCalculator, keep_freed_memory
from mlip.models.architectures.tesseral import Tesseral
from mlip.models.file.model_file import ModelFile
from mlip.models.potential import Potential
from mlip.models.spec import ModelSpec

CALLS = 9


def calculator_for(atoms: Atoms, electrostatics: bool) -> MLIPCalculator:
    arguments, elements = Tesseral.Arguments(electrostatics=electrostatics), tuple(sorted(set(atoms.numbers.tolist())))
    spec = ModelSpec.new(arguments, elements, outputs=("charges",) if electrostatics else ())
    return MLIPCalculator(ModelFile(spec, Potential(spec).state_dict(), {}), device="cpu")


if __name__ == "__main__":
    keep_freed_memory()
    for repeats in (1, 2):
        atoms = ase.io.read(sys.argv[1], 0).repeat(repeats)
        calculators = calculator_for(atoms, False), calculator_for(atoms, True)
        seconds: tuple[list[float], ...] = [], []
        for _ in range(CALLS):  # in turns, since a machine's speed drifts
            for calculator, times in zip(calculators, seconds, strict=True):
                start = time.perf_counter()
                calculator.calculate(atoms)
                times.append(time.perf_counter() - start)
        without, with_term = (1000 * statistics.median(times) for times in seconds)
        print(f"{len(atoms):,} atoms: {without:.0f} ms without the term, {with_term:.0f} ms with it")
