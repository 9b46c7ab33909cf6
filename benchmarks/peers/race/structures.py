"""The two structures, with velocities, from which every entrant's dynamics starts."""

from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms, units
from ase.build import bulk

from benchmarks.silicon_speed import SILICON


def starting_points(test_file: Path) -> tuple[list[Atoms], float]:
    """A small structure and a large one, and the time step in fs."""
    frame, random = ase.io.read(test_file, 0), np.random.default_rng(0)
    if set(frame.symbols) == {"Si"}:
        structures = [bulk("Si", a=SILICON, cubic=True).repeat(cells) for cells in (2, 5)]
        for atoms in structures:
            atoms.rattle(0.05)
        kelvin, femtoseconds = 600, 1.0
    elif frame.pbc.all():
        structures, kelvin, femtoseconds = [frame.repeat(1), frame.repeat(2)], 300, 0.5
    else:
        raise SystemExit("The race needs periodic data: its large structure is the first test frame, repeated.")
    for atoms in structures:
        spread = np.sqrt(kelvin * units.kB / atoms.get_masses())
        atoms.set_velocities(spread[:, None] * random.normal(size=(len(atoms), 3)))
    return structures, femtoseconds
