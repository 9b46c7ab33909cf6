"""Find the ideal crystal behind a frame that is rattled, strained, and perhaps many cells large."""

import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from ase import Atoms, units
from ase.calculators.calculator import BaseCalculator
from ase.geometry import minkowski_reduce

from mlip.evaluation.properties.folding import folded
from mlip.evaluation.properties.probe import relaxed
from mlip.evaluation.properties.samples import Sample
from mlip.graph.neighbors import search_pairs

EXACT = 0.01  # Å: the tolerance of the symmetry of a structure at rest
SOFT_BOND, SOFT_SOLID = 1.0, 40 * units.GPa  # eV/Å², and a modulus: stiffnesses that few solids fall short of
LOOSEST = 0.3  # the loosest tolerance, as a share of the distance between neighbours
STILL = 0.1  # Å: a frame so near to rest is a crystal even with no symmetry
MOST_ATOMS = 40  # the limit for a primitive cell
FMAX = 5e-4  # eV/Å


@dataclass(frozen=True)
class Crystal:
    """A crystal has a primitive and a conventional cell, both in the conventional axes."""

    primitive: Atoms
    conventional: Atoms
    space_group: str
    number: int  # the space group's number
    rotations: np.ndarray  # [operations, 3, 3], Cartesian
    sites: list[int]  # the atoms of the primitive cell that no symmetry maps onto an earlier one

    @classmethod
    def of(cls, atoms: Atoms, tolerance: float = EXACT) -> "Crystal | None":
        """Return the crystal with exactly the symmetry that `atoms` has to within a `tolerance` in Å."""
        if not (found := _symmetry(atoms, tolerance)):
            return None
        conventional = Atoms(found.std_types, cell=found.std_lattice, scaled_positions=found.std_positions, pbc=True)
        if not (exact := _symmetry(conventional, 1e-5)):
            return None
        firsts = np.unique(exact.mapping_to_primitive, return_index=True)[1]
        primitive = conventional[firsts]
        primitive.set_cell(exact.primitive_lattice)
        primitive.wrap()
        axes = conventional.cell.array.T
        rotations = axes @ np.unique(exact.rotations, axis=0) @ np.linalg.inv(axes)
        sites = np.unique(exact.equivalent_atoms[firsts], return_index=True)[1].tolist()
        return cls(primitive, conventional, exact.international, exact.number, rotations, sites)

    @property
    def name(self) -> str:
        return f"{self.primitive.get_chemical_formula(empirical=True)} ({self.space_group})"

    @cached_property
    def bond(self) -> float:
        """Return the shortest distance between two atoms, in Å."""
        return shortest_distance(self.primitive)

    def supercell_matrix(self, width: float) -> np.ndarray:
        """Return the repeated conventional cell with vectors of at least `width` Å, `[3, 3]` in primitive vectors."""
        repeats = np.ceil(width / self.conventional.cell.lengths())
        return np.rint(repeats[:, None] * self.primitive.cell.scaled_positions(self.conventional.cell)).astype(int)

    def supercell(self, width: float) -> Atoms:
        """Return that cell's atoms, of which the first are those of the primitive cell."""
        from ase.build import make_supercell  # slow to import

        return make_supercell(self.primitive, self.supercell_matrix(width), order="cell-major")


def idealized(sample: Sample, calculator: BaseCalculator) -> Crystal | None:
    """Return the most symmetric crystal that the frame can be a disturbed copy of; None for a liquid or random alloy.

    The frame's forces and stress say how far from rest it can be, so a true distortion is not taken for a disturbance.
    `calculator` only stands in for missing labels: a crystal that it makes unstable must be found all the same.
    """
    atoms = sample.atoms
    forces = calculator.get_forces(atoms) if sample.forces is None else sample.forces
    stress = calculator.get_stress(atoms) if sample.stress is None else sample.stress
    bond = min(1.1 * (atoms.get_volume() / len(atoms)) ** (1 / 3), 1.2 * shortest_distance(atoms))
    rattle = np.linalg.norm(forces, axis=1).max() / SOFT_BOND
    primitive = folded(atoms, min(EXACT + rattle, LOOSEST * bond))
    if len(primitive) > MOST_ATOMS:
        return None
    # Folding has averaged much of the rattle away, but none of the strain.
    reach = rattle * np.sqrt(len(primitive) / len(atoms)) + 2 * bond * np.abs(stress).max() / SOFT_SOLID
    crystal = _most_symmetric(primitive, min(EXACT + reach, LOOSEST * bond))
    is_ordered = crystal and (len(crystal.rotations) > 2 or len(primitive) < len(atoms) or reach < STILL)
    return crystal if is_ordered else None


def at_rest(crystal: Crystal, calculator: BaseCalculator) -> Crystal | None:
    """Relax the crystal and its cell within its symmetry, which leaves an instability for the other checks to find."""
    from ase.constraints import FixSymmetry  # slow to import

    atoms = crystal.primitive.copy()
    with warnings.catch_warnings(action="ignore"):  # ASE warns of long steps, and spglib warns too
        atoms.set_constraint(FixSymmetry(atoms, symprec=1e-4))
        atoms = relaxed(atoms, calculator, FMAX, with_cell=True)
    return Crystal.of(atoms)


def primitive_of(atoms: Atoms) -> Atoms:
    """Return the smallest cell that repeats to this one. Atoms that differ, as in their moments, stay different."""
    values = [array.reshape(len(atoms), -1).astype(str) for name, array in atoms.arrays.items() if name != "positions"]
    types = np.unique(np.hstack(values), axis=0, return_inverse=True)[1].ravel()
    if not (found := _symmetry(atoms, EXACT, types)):
        return atoms
    primitive = atoms[np.unique(found.mapping_to_primitive, return_index=True)[1]]
    primitive.set_cell(minkowski_reduce(found.primitive_lattice)[0])
    return primitive if len(primitive) < len(atoms) else atoms


def shortest_distance(atoms: Atoms) -> float:
    reach = 1.2 * (atoms.get_volume() / len(atoms)) ** (1 / 3)  # even close packing has a pair within 1.13 of that
    return float(search_pairs(atoms.positions, atoms.cell.array, atoms.pbc, reach)[2].min(initial=reach))


def _most_symmetric(atoms: Atoms, loosest: float) -> Crystal | None:
    """Return the most symmetric crystal over several tolerances, since too loose a one can confuse the search."""
    found = [Crystal.of(atoms, tolerance) for tolerance in (EXACT, loosest / 2, loosest)]
    return max(filter(None, found), key=lambda one: (-len(one.primitive), len(one.rotations)), default=None)


def _symmetry(atoms: Atoms, tolerance: float, types: np.ndarray | None = None) -> Any:
    import spglib  # slow to import

    # By a setting of the whole process, spglib either raises its errors, or warns at every call and returns None.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        try:
            cell: Any = atoms.cell.array, atoms.get_scaled_positions(), atoms.numbers if types is None else types
            return spglib.get_symmetry_dataset(cell, tolerance)
        except spglib.SpglibError:
            return None
