"""Make the structures that training data often lacks: clusters, surfaces, pulled atoms and broken bonds."""

import numpy as np
from ase import Atoms
from ase.data import covalent_radii

from mlip.data.frames import Frames
from mlip.graph.neighbors import search_pairs
from mlip.workflows.calibration import sample
from mlip.workflows.teaching.structures import labelled_structure

CLUSTER_SIZES, CLUSTER_RADIUS = (4, 24), 6.0  # atoms, and Å
MOST_WHOLE = 150  # atoms; of a larger structure only clusters are made
LOOSEST = 1.0  # Å beyond a covalent bond. Few potentials have learnt atoms that are further from all others


def sampled(frames: Frames, most_atoms: int, needs_state: bool = False) -> list[Atoms]:
    """Return some of the frames with their labels, of all elements and heads."""
    frames = sample(frames, most_atoms)
    return [labelled_structure(frames, index, needs_state) for index in range(len(frames))]


def probe(parent: Atoms, random: np.random.Generator) -> Atoms:
    """Return a structure that is made of the parent's atoms, with some of their bonds broken."""
    atoms, is_small = parent.copy(), len(parent) <= MOST_WHOLE
    atoms.set_constraint()
    if atoms.pbc.any() and is_small and random.random() < 0.1:
        return cleaved(atoms, random)
    if atoms.pbc.any() or not is_small:
        atoms = cluster(atoms, random)
    direction = random.normal(size=3)
    heights = atoms.positions @ (direction := direction / np.linalg.norm(direction))
    # The atoms beyond a plane move away: none, only the outermost, or a fragment.
    count = random.choice([0, 1, int(random.integers(len(atoms)))])
    atoms.positions[np.argsort(-heights)[:count]] += random.uniform(0.2, 1.5) * direction
    atoms.rattle(0.05, rng=random)
    return atoms


def cleaved(crystal: Atoms, random: np.random.Generator) -> Atoms:
    """Return the crystal with a crack or a vacuum across one of its periodic directions."""
    atoms, axis = crystal.copy(), random.choice(np.flatnonzero(crystal.pbc))
    atoms.translate(random.random() * atoms.cell[axis])
    atoms.wrap()
    atoms.cell[axis] *= 1 + random.uniform(1, 6) / atoms.cell.lengths()[axis]
    return atoms


def cluster(atoms: Atoms, random: np.random.Generator, sizes: tuple[int, int] = CLUSTER_SIZES) -> Atoms:
    """Return the neighbours of one atom, a little contracted. They are whole formula units, if one is small enough."""
    center, size = random.integers(len(atoms)), round(np.exp(random.uniform(*np.log(sizes))))
    pairs, shifts, _ = search_pairs(atoms.positions, atoms.cell.array, atoms.pbc, CLUSTER_RADIUS)
    pairs, shifts = np.vstack([[center, center], pairs, pairs[:, ::-1]]), np.vstack([np.zeros(3), shifts, -shifts])
    others, shifts = pairs[pairs[:, 0] == center, 1], shifts[pairs[:, 0] == center]
    vectors = atoms.positions[others] + shifts @ atoms.cell.array - atoms.positions[center]
    order = np.argsort(np.linalg.norm(vectors - random.normal(0, 0.5, 3), axis=1))
    numbers, (elements, counts) = atoms.numbers[others], np.unique(atoms.numbers, return_counts=True)
    unit, chosen = counts // np.gcd.reduce(counts), order[:size]
    if units := size // unit.sum():
        chosen = np.concatenate([order[numbers[order] == z][: n * units] for z, n in zip(elements, unit, strict=True)])
    cut = atoms[others[chosen]]
    cut.positions, cut.cell, cut.pbc = vectors[chosen] * random.uniform(0.92, 1.02), np.zeros(3), False
    return cut


def holds_together(atoms: Atoms) -> bool:
    """Return whether the structure is more than a dimer, and has no atom that is nearly alone."""
    radii = covalent_radii[atoms.numbers]
    pairs, _, distances = search_pairs(atoms.positions, atoms.cell.array, atoms.pbc, 2 * radii.max() + LOOSEST)
    is_bond = distances < radii[pairs].sum(axis=1) + LOOSEST
    return is_bond.sum() > 1 and len(np.unique(pairs[is_bond])) == len(atoms)


def shaken(parent: Atoms, random: np.random.Generator) -> Atoms:
    """Return the structure with its atoms displaced and its cell strained, each by a random amount."""
    atoms, strain = parent.copy(), random.normal(0, random.uniform(0, 0.03), (3, 3))
    atoms.set_constraint()
    if atoms.pbc.all():
        atoms.set_cell(atoms.cell @ (np.eye(3) * random.uniform(0.98, 1.02) + strain), scale_atoms=True)
    atoms.rattle(random.uniform(0.01, 0.2), rng=random)
    return atoms
