"""Which atoms a file says were held fixed."""

import numpy as np
from ase import Atoms
from ase.constraints import FixAtoms, FixCartesian, FixedLine, FixedPlane, FixScaled

from mlip.readers.raw import RawFrame

# Columns of one or three flags an atom, as ASE, pymatgen and fairchem name them, and the flag that means "fixed".
FLAG_COLUMNS = {"move_mask": False, "selective_dynamics": False, "fixed": True}


def fixed_directions(frame: RawFrame) -> np.ndarray:
    """[atoms, 3]: true where an atom could not move."""
    atoms = len(frame.numbers)
    fixed = np.zeros((atoms, 3), bool)
    for name, means_fixed in FLAG_COLUMNS.items():
        flags = frame.arrays.get(name)
        if flags is not None and flags.dtype.kind in "biuf" and flags.shape in ((atoms,), (atoms, 1), (atoms, 3)):
            fixed |= (flags.reshape(atoms, -1) != 0) == means_fixed
    return fixed


def move_mask(atoms: Atoms) -> np.ndarray:
    """[atoms, 3], from the constraints that hold single atoms. Those on bonds or the centre of mass fix none."""
    moves = np.ones((len(atoms), 3), bool)
    for constraint in atoms.constraints:
        if isinstance(constraint, FixCartesian | FixScaled):
            moves[constraint.index] &= ~constraint.mask
        elif isinstance(constraint, FixAtoms | FixedLine | FixedPlane):
            moves[constraint.index] = False
    return moves
