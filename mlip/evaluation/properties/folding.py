"""Fold a rattled supercell into its primitive cell, with the positions averaged.

spglib does this for a frame at rest, but loses its way in one from dynamics.
"""

import numpy as np
from ase import Atoms
from ase.geometry import minkowski_reduce

FIRST_LOOK = 8  # so many atoms are tried first, since most shifts already fail on them


def folded(atoms: Atoms, tolerance: float) -> Atoms:
    """Fold the frame by every shift that takes it onto itself, to within an RMS `tolerance` in Å."""
    cell = np.array(minkowski_reduce(atoms.cell)[0])
    fractions = atoms.positions @ np.linalg.inv(cell)
    elements, counts = np.unique(atoms.numbers, return_counts=True)
    first, *others = np.flatnonzero(atoms.numbers == elements[counts.argmin()])
    found = (_exact_shift(atoms.numbers, fractions, cell, fractions[n] - fractions[first], tolerance) for n in others)
    shifts = _closed([shift for shift in found if shift is not None], len(atoms))
    if len(shifts) == 1 or (counts % len(shifts)).any():
        return atoms
    lattice = _shortest_basis(np.concatenate([_wrapped(shifts) @ cell, cell]))

    left, numbers, positions = np.arange(len(atoms)), [], []
    while len(left):
        offsets = _wrapped((atoms.positions[left] - atoms.positions[left[0]]) @ np.linalg.inv(lattice)) @ lattice
        distances = np.where(atoms.numbers[left] == atoms.numbers[left[0]], np.linalg.norm(offsets, axis=1), np.inf)
        copies = np.argsort(distances, kind="stable")[: len(shifts)]
        numbers.append(atoms.numbers[left[0]])
        positions.append(atoms.positions[left[0]] + offsets[copies].mean(0))
        left = np.delete(left, copies)
    is_whole = np.isclose(abs(np.linalg.det(lattice)) * len(shifts), atoms.get_volume())
    return Atoms(numbers, positions, cell=lattice, pbc=True) if is_whole else atoms


def _exact_shift(
    numbers: np.ndarray, fractions: np.ndarray, cell: np.ndarray, shift: np.ndarray, tolerance: float
) -> np.ndarray | None:
    """Return the shift near this one that takes each atom to another of its element, or None. Both are fractional."""
    for count, limit in ((FIRST_LOOK, 3 * tolerance), (len(numbers), 2 * tolerance), (len(numbers), tolerance)):
        offsets = _wrapped(fractions - (fractions[:count, None] + shift))
        squares = np.where(numbers[:count, None] == numbers, np.square(offsets @ cell).sum(2), np.inf)
        targets = squares.argmin(1)
        if squares.min(1).mean() > limit**2:
            return None
        shift = shift + offsets[np.arange(len(targets)), targets].mean(0)  # over all atoms, the rattle cancels exactly
    return shift if len(set(targets)) == len(numbers) else None


def _closed(shifts: list[np.ndarray], atoms: int) -> np.ndarray:
    """Return the group of translations that the shifts generate, `[shifts, 3]`. Each is a multiple of 1 / `atoms`."""
    group = np.zeros((1, 3), int)
    for shift in shifts:
        multiples = np.unique(np.arange(atoms)[:, None] * np.rint(shift * atoms).astype(int) % atoms, axis=0)
        if not (group == np.rint(shift * atoms) % atoms).all(1).any() and len(group) <= atoms:
            group = np.unique((group[:, None] + multiples).reshape(-1, 3) % atoms, axis=0)
    return group / atoms


def _shortest_basis(vectors: np.ndarray) -> np.ndarray:
    basis: list[np.ndarray] = []
    for vector in vectors[np.linalg.norm(vectors, axis=1).argsort(kind="stable")]:
        if len(basis) < 3 and np.linalg.matrix_rank([*basis, vector], 1e-6) > len(basis):
            basis.append(vector)
    return np.array(basis)


def _wrapped(fractions: np.ndarray) -> np.ndarray:
    return fractions - np.rint(fractions)
