"""Teachers for tests, which are EMT with a fault."""

import os

from ase.calculators.emt import EMT


class Teacher(EMT):
    """Adds `zero` for each copper atom, and multiplies the results by `factor`, on clusters by `of_clusters` too."""

    def __init__(self, zero=0.0, factor=1.0, of_clusters=1.0, unknown=None, calls=None):
        super().__init__()
        self.zero, self.factor, self.of_clusters, self.unknown = zero, factor, of_clusters, unknown
        self.calls = calls

    def calculate(self, atoms, *arguments):
        if self.unknown in list(atoms.symbols):
            raise KeyError(self.unknown)
        if self.calls:
            with open(self.calls, "a") as file:
                print(os.getpid(), file=file)
        super().calculate(atoms, *arguments)
        factor = self.factor * (1 if atoms.pbc.any() else self.of_clusters)
        energy = factor * self.results["energy"] + self.zero * atoms.symbols.count("Cu")
        self.results = {"energy": energy, "forces": factor * self.results["forces"]}


def taught_by(**options):
    words = (f"teacher.calculator_options.{name}={value}" for name, value in options.items())
    return ["teacher.calculator=tests.workflows.teachers.Teacher", *words]
