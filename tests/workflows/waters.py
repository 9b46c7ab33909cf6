"""Water molecules under made-up levels of theory."""

import numpy as np
from ase.build import molecule

from tests.samples import labelled


def waters(count, seed, stiffness=1.0, shift=0.0, **info):
    """Return the same geometries for the same seed, with labels times `stiffness` and energies plus `shift`."""
    rng, frames = np.random.default_rng(seed), []
    for _ in range(count):
        atoms = molecule("H2O")
        atoms.rattle(0.05, rng=rng)
        results = labelled(atoms, "energy", "forces").calc.results
        results |= {"energy": stiffness * results["energy"] + shift, "forces": stiffness * results["forces"]}
        atoms.info |= info
        frames.append(atoms)
    return frames
