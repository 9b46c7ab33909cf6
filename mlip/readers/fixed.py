"""Find the atoms that a file says were held fixed."""

import numpy as np
from ase import Atoms
from ase.constraints import FixAtoms, FixCartesian, FixedLine, FixedPlane, FixScaled

from mlip.readers.raw import RawFrame

# ASE, pymatgen and fairchem give these names to a column of one or three flags an atom. The value means "fixed".
FLAG_COLUMNS = {"move_mask": False, "selective_dynamics": False, "fixed": True}


def fixed_directions(frame: RawFrame) -> np.ndarray:
    """Return a mask, `[atoms, 3]`, that is true where an atom could not move."""
    atoms = len(frame.numbers)
    fixed = np.zeros((atoms, 3), bool)
    for name, means_fixed in FLAG_COLUMNS.items():
        flags = frame.arrays.get(name)
        if flags is not None and flags.dtype.kind in "biuf" and flags.shape in ((atoms,), (atoms, 1), (atoms, 3)):
            fixed |= (flags.reshape(atoms, -1) != 0) == means_fixed
    return fixed


def move_mask(atoms: Atoms) -> np.ndarray:
    """Return where atoms may move, `[atoms, 3]`. Constraints on bonds or on the centre of mass fix no atom."""
    moves = np.ones((len(atoms), 3), bool)
    for constraint in atoms.constraints:
        if isinstance(constraint, FixCartesian | FixScaled):
            moves[constraint.index] &= ~constraint.mask
        elif isinstance(constraint, FixAtoms | FixedLine | FixedPlane):
            moves[constraint.index] = False
    return moves
