"""Find the frames of the data that are a given crystal: strained, rattled, with a vacancy, or cut into a slab."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from ase import Atoms, units
from ase.geometry import minkowski_reduce

from mlip.evaluation.properties.crystal import Crystal
from mlip.evaluation.properties.samples import Sample
from mlip.evaluation.properties.shapes import has_vacuum, unwrapped

MOST_STRAIN = 0.08
ON_SITE = (0.2, 0.6)  # bond lengths that atoms may be from their sites: on average, and at most (a split vacancy)
LONGEST_VECTOR = 40.0  # Å
STILL, UNSTRESSED = 0.02, 0.2 * units.GPa  # a frame with less rattle, in Å, and less stress gives the data's cell
TRIED = 200  # the most ways to lay a frame's cell on the lattice that are tried, the least strained first


@dataclass(frozen=True)
class Match:
    """A match is a bulk frame laid on the crystal. Its vectors and tensors are in the crystal's axes."""

    sample: Sample
    cell: np.ndarray  # [3, 3]: the frame's cell without the strain, Å
    rotation: np.ndarray  # [3, 3]: `vectors @ rotation` takes the frame's to the crystal's axes
    strain: np.ndarray  # [3, 3]
    basis: np.ndarray  # [atoms]: the atom of the primitive cell of which each is a copy
    sites: np.ndarray  # [atoms, 3], Å
    displacements: np.ndarray  # [atoms, 3], Å
    vacancies: int

    @property
    def is_at_rest(self) -> bool:
        stress = self.sample.stress
        return not self.vacancies and self.rattle < STILL and stress is not None and np.abs(stress).max() < UNSTRESSED

    @property
    def rattle(self) -> float:
        """Return the RMS length of the displacements, in Å."""
        return float(np.sqrt(np.square(self.displacements).sum(1).mean()))


def match_bulk(crystal: Crystal, sample: Sample) -> Match | None:
    """Lay a frame on the crystal. Return None unless it has every atom of the crystal, or all but one."""
    atoms, primitive = sample.atoms, crystal.primitive
    vacancies = -len(atoms) % len(primitive)
    cell = np.array(minkowski_reduce(atoms.cell)[0])
    volume_ratio = atoms.get_volume() / len(atoms) / (primitive.get_volume() / len(primitive))
    if vacancies > 1 or not 0.7 < volume_ratio < 1.5 or np.linalg.norm(cell[2]) > LONGEST_VECTOR:
        return None
    maps = _plane_maps(crystal, cell[:2])
    # The third vector is the lattice vector nearest to where the first two take it.
    ideal = np.rint(cell @ maps @ np.linalg.inv(primitive.cell)) @ primitive.cell.array
    counts = np.rint(np.abs(np.linalg.det(ideal)) / primitive.get_volume()) * len(primitive)
    maps = np.linalg.inv(cell) @ ideal[np.isin(counts - len(atoms), (0, 1))]
    for unstrain in _least_strained(maps):
        if placed := _place(crystal, atoms.numbers, atoms.positions @ unstrain):
            left, stretches, right = np.linalg.svd(unstrain)
            strain = right.T @ np.diag(1 / stretches - 1) @ right
            count = round(abs(np.linalg.det(cell @ unstrain)) / primitive.get_volume()) * len(primitive)
            return Match(sample, cell @ unstrain, left @ right, strain, *placed, vacancies=count - len(atoms))
    return None


def slab_normal(crystal: Crystal, slab: Atoms) -> np.ndarray | None:
    """Return the slab's unit normal in the crystal's axes, or None unless the middle of the slab is this crystal."""
    is_open = has_vacuum(slab)
    plane = np.array(minkowski_reduce(slab.cell.complete(), ~is_open)[0])[~is_open]
    if np.linalg.norm(plane, axis=1).max() > LONGEST_VECTOR:
        return None
    normal = _unit(np.cross(*plane))
    positions = unwrapped(slab).positions
    heights = positions @ normal
    is_middle = np.abs(heights - np.median(heights)) <= max(np.ptp(heights) / 4, crystal.bond)
    for unstrain in _least_strained(_plane_maps(crystal, plane)):
        if _place(crystal, slab.numbers[is_middle], positions[is_middle] @ unstrain):
            return _unit(normal @ unstrain)
    return None


def _plane_maps(crystal: Crystal, plane: np.ndarray) -> np.ndarray:
    """Return the maps, `[maps, 3, 3]`, that lay two vectors on the lattice with little strain and keep the normal."""
    firsts, seconds = (_lattice_vectors(crystal, length) for length in np.linalg.norm(plane, axis=1))
    images = np.round(firsts @ crystal.rotations, 4) @ np.array([1, np.e, np.pi**2])
    firsts = firsts[np.unique(images.max(0).round(2), return_index=True)[1]]  # keep one of each symmetric family
    cosines = _unit(firsts) @ _unit(seconds).T
    is_alike = (np.abs(cosines - _unit(plane[0]) @ _unit(plane[1])) < 2 * MOST_STRAIN) & (np.abs(cosines) < 0.9)
    first, second = (vectors[chosen] for vectors, chosen in zip((firsts, seconds), is_alike.nonzero(), strict=True))
    normals = _unit(np.cross(first, second))
    # Take mirror images too, since the frame may be of the other hand.
    targets = np.concatenate([np.stack([first, second, sign * normals], 1) for sign in (1, -1)])
    return np.linalg.inv([*plane, _unit(np.cross(*plane))]) @ targets


def _lattice_vectors(crystal: Crystal, length: float) -> np.ndarray:
    """Return the lattice vectors of about this length, `[vectors, 3]`."""
    cell = crystal.primitive.cell
    reach = np.ceil(length * (1 + MOST_STRAIN) * cell.reciprocal().lengths()).astype(int)
    vectors = (np.indices(2 * reach + 1).reshape(3, -1).T - reach) @ cell.array
    return vectors[np.abs(np.linalg.norm(vectors, axis=1) / length - 1) < MOST_STRAIN]


def _least_strained(maps: np.ndarray) -> Iterator[np.ndarray]:
    strains = np.abs(np.linalg.svd(maps, compute_uv=False) - 1).max(1, initial=0)
    return (maps[n] for n in np.argsort(strains, kind="stable")[:TRIED] if strains[n] < MOST_STRAIN)


def _place(
    crystal: Crystal, numbers: np.ndarray, positions: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """Return each atom's `basis`, `sites` and `displacements`, if some shift brings every atom close to a site."""
    primitive = crystal.primitive
    cell, inverse = primitive.cell.array, np.linalg.inv(primitive.cell)
    is_other_element = numbers[:, None] != primitive.numbers

    def nearest(shifted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        fractions = (shifted[:, None] - primitive.positions) @ inverse
        offsets = (fractions - np.rint(fractions)) @ cell
        basis = (np.square(offsets).sum(2) + 1e6 * is_other_element).argmin(1)
        return basis, offsets[np.arange(len(basis)), basis]

    if is_other_element.all(1).any():
        return None
    for anchor in itertools.compress(primitive.positions, ~is_other_element[0]):
        shifted = positions - positions[0] + anchor
        shifted -= np.median(nearest(shifted)[1], axis=0)  # the first atom is off its own site too
        basis, displacements = nearest(shifted)
        centred = displacements - displacements.mean(0)
        distances = np.linalg.norm(centred, axis=1) / crystal.bond
        if distances.mean() < ON_SITE[0] and distances.max() < ON_SITE[1]:
            return basis, shifted - displacements, centred
    return None


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
