"""Make small rattled alloys with EMT labels."""

import numpy as np
from ase.build import bulk

from tests.samples import labelled


def alloys(*formulas, seed=0, zeros=None):
    """Six frames of each. `zeros` are added to EMT's energy, for each atom of an element."""
    rng, frames = np.random.default_rng(seed), []
    for formula in formulas * 6:
        atoms = bulk("Cu", a=3.85, cubic=True)
        atoms.symbols = formula
        atoms.rattle(0.08, rng=rng)
        labelled(atoms, "energy", "forces").calc.results["energy"] += sum(
            (zeros or {}).get(s, 0) for s in atoms.symbols
        )
        frames.append(atoms)
    return frames
