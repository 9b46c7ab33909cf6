"""Whether a structure is bulk, a slab or a molecule."""

import numpy as np
from ase import Atoms, units

J_PER_M2 = units.J / units.m**2
VACUUM = 4.5  # Å with no atom


def has_vacuum(atoms: Atoms) -> np.ndarray:
    """[3]: whether the structure ends along each cell vector, by its boundary or by an empty layer."""
    fractions = np.sort(atoms.get_scaled_positions(), axis=0)
    gaps = np.diff(fractions, axis=0, append=fractions[:1] + 1).max(0)
    return ~atoms.pbc | (gaps > VACUUM * atoms.cell.complete().reciprocal().lengths())


def surface_area(slab: Atoms) -> float:
    """Å², of one face."""
    return float(np.linalg.norm(np.cross(*slab.cell[~has_vacuum(slab)])))


def in_one_piece(atoms: Atoms) -> Atoms:
    """A copy of a slab or a molecule that no boundary of its cell cuts where it has vacuum."""
    whole, fractions = atoms.copy(), atoms.get_scaled_positions()
    for axis in np.flatnonzero(has_vacuum(atoms) & atoms.pbc):
        levels = np.sort(fractions[:, axis])
        top = levels[np.diff(levels, append=levels[0] + 1).argmax()]
        fractions[:, axis] -= fractions[:, axis] > top
    whole.set_scaled_positions(fractions)
    return whole
