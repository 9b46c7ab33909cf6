"""Read ABACUS's MD_dump, which has the structures of an MD run and no energies."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from ase import units

from mlip.readers.codes.scanning import Scanner, Step
from mlip.readers.lines import open_lines, whole
from mlip.readers.raw import UnfinishedStep


class Dump:
    """A dump holds the structures by step number. A restart appends to the file, so a number may have several."""

    def __init__(self, path: Path, atoms: int) -> None:
        self.steps: defaultdict[int, list[Step]] = defaultdict(list)
        self.is_cut = False
        with open_lines(path, "MDSTEP") as lines:
            scanner = Scanner(lines)
            try:
                while line := scanner.take():
                    number = _field(scanner, line, "MDSTEP:")
                    self.steps[int(np.nan_to_num(scanner.number(number)))].append(_structure(scanner, atoms))
            except UnfinishedStep:
                self.is_cut = True

    def structure(self, number: int, forces: np.ndarray | None) -> Step | None:
        """Find a step's structure. Versions count steps differently, so equal forces outweigh an equal number."""
        for near in (number, number - 1, number + 1):
            for step in reversed(self.steps.get(near, [])):
                if step.forces is None or forces is None:
                    if near == number:
                        return step
                elif np.allclose(step.forces, forces, rtol=1e-4, atol=2e-5):
                    return step
        return None


def _field(scanner: Scanner, line: str, name: str) -> str:
    if not whole(line).lstrip().startswith(name):
        raise scanner.lines.error(f"expected {name} but found {line.strip()[:60]!r}")
    return line.lstrip().removeprefix(name)


def _structure(scanner: Scanner, atoms: int) -> Step:
    """Read one structure. Before version 3.1.4, the lattice constant is in Bohr and positions are multiples of it."""
    constant = _field(scanner, scanner.take(), "LATTICE_CONSTANT:")
    _field(scanner, scanner.take(), "LATTICE_VECTORS")
    cell = scanner.vectors(r"(?=-?\d)", 3)
    if "VIRIAL" in (heading := scanner.take()):
        scanner.vectors(r"(?=-?\d)", 3)
        heading = scanner.take()
    columns = _field(scanner, heading, "INDEX")
    is_in_angstrom = "POSITION (Angstrom)" in columns
    if is_in_angstrom != ("Angstrom" in constant) or not (is_in_angstrom or "POSITIONS" in columns):
        raise scanner.lines.error("the positions and the lattice constant name different units")
    scale = scanner.number(constant) * (1 if is_in_angstrom else units.Bohr)
    table = scanner.vectors(r"\d+ +[A-Za-z]\S* ", atoms, columns=6 if "FORCE" in columns else 3)
    forces = table[:, 3:] if "FORCE" in columns else None
    return Step(positions=table[:, :3] * (1 if is_in_angstrom else scale), cell=scale * cell, forces=forces)
