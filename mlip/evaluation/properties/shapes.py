"""Tell whether a structure is bulk, a slab or a molecule."""

import numpy as np
from ase import Atoms, units

J_PER_M2 = units.J / units.m**2
VACUUM = 4.5  # Å, the thinnest empty layer that counts as vacuum


def has_vacuum(atoms: Atoms) -> np.ndarray:
    """Return for each cell vector whether the structure ends along it, at its boundary or at an empty layer."""
    fractions = np.sort(atoms.get_scaled_positions(), axis=0)
    gaps = np.diff(fractions, axis=0, append=fractions[:1] + 1).max(0)
    return ~atoms.pbc | (gaps > VACUUM * atoms.cell.complete().reciprocal().lengths())


def surface_area(slab: Atoms) -> float:
    """Return the area of one face of a slab, in Å²."""
    return float(np.linalg.norm(np.cross(*slab.cell[~has_vacuum(slab)])))


def unwrapped(atoms: Atoms) -> Atoms:
    """Return a copy of a slab or a molecule that no boundary of its cell cuts where it has vacuum."""
    whole, fractions = atoms.copy(), atoms.get_scaled_positions()
    for axis in np.flatnonzero(has_vacuum(atoms) & atoms.pbc):
        levels = np.sort(fractions[:, axis])
        top = levels[np.diff(levels, append=levels[0] + 1).argmax()]
        fractions[:, axis] -= fractions[:, axis] > top
    whole.set_scaled_positions(fractions)
    return whole
