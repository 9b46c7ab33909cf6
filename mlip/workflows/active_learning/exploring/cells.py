"""Make cells of a size that suits DFT from the user's structures: bulk, defects, surfaces, clusters and alloys."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from ase import Atoms
from ase.geometry import get_distances, minkowski_reduce
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from mlip.config.learning import KINDS
from mlip.core.bonding import BONDS
from mlip.core.errors import UserError
from mlip.evaluation.checks.dynamics import BONDED, contacts
from mlip.evaluation.properties.crystal import primitive_of
from mlip.evaluation.properties.shapes import has_vacuum
from mlip.workflows.teaching.probes import cluster
from mlip.workflows.teaching.structures import KIND

VACUUM = 6.0  # Å on each side
THICKNESS = (7.0, 14.0)  # Å, of a slab
SHAPES = 20  # so many supercells are drawn, and the widest is taken
LARGEST_PATTERN = 8  # atoms in the unit of an ordered alloy
_NEVER_ALLOYED = {1, 2, 5, 6, 7, 8, 9, 10, 15, 16, 17, 18, 33, 34, 35, 36, 52, 53, 54, 85, 86}  # all but Si, Ge, metals


@dataclass(frozen=True)
class Cells:
    structures: Sequence[Atoms]
    kinds: Collection[str]  # with none, the structures are taken as they are
    size: int  # the atoms in a cell, unless a structure's smallest has more
    random: np.random.Generator

    def draw(self, relaxes: bool) -> Iterator[Atoms]:
        """Yield cells without end, a kind at a time. Those with too close atoms come only if the caller `relaxes`."""
        parents = {kind: self._parents(kind) for kind in KINDS if kind in self.kinds}
        if self.kinds and not any(parents.values()):
            raise UserError(f"learn.explore=[{','.join(self.kinds)}] applies to none of the structures; add bulk")
        turns = {kind: itertools.cycle(some) for kind, some in parents.items() if some}
        for kind in itertools.cycle(turns):
            yield self._made(kind, next(turns[kind]), bool(parents.get("alloys")), relaxes)
        for atoms in itertools.cycle(self.structures):
            yield _tagged(atoms.copy(), atoms, "bulk")

    @cached_property
    def units(self) -> list[Atoms]:
        return [primitive_of(one) if _may_change(one) and _is_bulk(one) else one for one in self.structures]

    @cached_property
    def solids(self) -> list[Atoms]:
        """Return the units that are one bonded network. A molecule must not be cut, or robbed of an atom."""
        return [unit for unit in self.units if _may_change(unit) and _is_bulk(unit) and not _is_molecular(unit)]

    @cached_property
    def metals(self) -> list[Atoms]:
        return [unit for unit in self.solids if _NEVER_ALLOYED.isdisjoint(unit.numbers)]

    def _parents(self, kind: str) -> list[Atoms]:
        if kind == "alloys":
            return self.metals if len({number for unit in self.metals for number in unit.numbers}) > 1 else []
        return {"bulk": self.units, "liquid": list(filter(_is_bulk, self.units))}.get(kind, self.solids)

    def _made(self, kind: str, parent: Atoms, has_alloys: bool, relaxes: bool) -> Atoms:
        random, is_metal = self.random, any(parent is one for one in self.metals)
        if kind == "surfaces":
            atoms = self._grown(self._slab(parent), self.size)
        elif kind == "alloys" and random.random() < 0.5:  # a small pattern, repeated
            pattern = self._grown(parent, int(random.integers(2, LARGEST_PATTERN + 1)), shapes=2)
            atoms = self._grown(self._mixed(pattern), self.size)
            return _tagged(atoms, parent, kind)
        else:
            atoms = self._grown(parent, self.size) if _may_change(parent) else parent.copy()
        if kind == "alloys" or (has_alloys and is_metal and kind != "bulk" and random.random() < 0.6):
            atoms = self._mixed(atoms)
        if kind == "defects" and len(atoms) > 1:
            atoms = self._with_interstitial(atoms) if relaxes and random.random() < 0.4 else self._with_vacancy(atoms)
        elif kind == "clusters":
            atoms = self._cluster(atoms)
        return _tagged(atoms, parent, kind)

    def _grown(self, unit: Atoms, most: int, shapes: int = SHAPES) -> Atoms:
        """Return a compact supercell of at `most` so many atoms. Its shape is random, so that many waves fit one."""
        from ase.build import make_supercell  # slow to import

        is_solid, count = ~has_vacuum(unit), most // len(unit)
        if count < 2 or not is_solid.any():
            return unit.copy()

        def drawn() -> np.ndarray:  # in Hermite's normal form, which every supercell has
            matrix, left, (*others, last) = np.eye(3, dtype=int), count, np.flatnonzero(is_solid)
            for axis in others:
                matrix[axis, axis] = self.random.choice([n for n in range(1, left + 1) if left % n == 0])
                left //= matrix[axis, axis]
            matrix[last, last] = left
            matrix += np.triu(self.random.integers(0, matrix.diagonal(), (3, 3)), 1) * np.outer(is_solid, is_solid)
            return minkowski_reduce(matrix @ unit.cell.array, is_solid)[1] @ matrix

        widths = {np.linalg.norm((one := drawn())[is_solid] @ unit.cell, axis=1).min(): one for _ in range(shapes)}
        whole = unit.copy()
        whole.cell = unit.cell.complete()
        return make_supercell(whole, widths[max(widths)])

    def _slab(self, unit: Atoms) -> Atoms:
        from ase.build import surface  # slow to import

        miller = self.random.permutation([1, *self.random.integers(-1, 2, 2)])
        spacing = 1 / np.linalg.norm(miller @ unit.cell.reciprocal())
        layers = min(round(self.random.uniform(*THICKNESS) / spacing), self.size // len(unit) // 2)
        cut = unit.copy()
        cut.translate(self.random.random(3) @ unit.cell)
        return surface(cut, miller, max(layers, 1), VACUUM, periodic=True)

    def _cluster(self, crystal: Atoms) -> Atoms:
        """Return a particle with one atom that hangs on a single bond, as hot ones have from time to time.

        The network learns only atoms that are bound as well as the weakest in its frames. Cohesion has the rest.
        """
        atoms = cluster(crystal, self.random, (max(self.size // 3, 3), max(self.size, 3)))
        way = self.random.standard_normal(3)
        moved, top = np.argsort(atoms.positions @ way)[[0, -1]]
        bond = BONDS[atoms.numbers[[moved, top]]].mean()
        atoms.positions[moved] = atoms.positions[top] + bond * way / np.linalg.norm(way)
        atoms.center(VACUUM)
        atoms.pbc = True  # a code that takes the crystal may take nothing else
        return atoms

    def _mixed(self, atoms: Atoms) -> Atoms:
        """Return the sites with swapped atoms, or with those of another structure too, in any proportions."""
        new = atoms[self.random.permutation(len(atoms))]
        if len(set(atoms.numbers)) == 1 or self.random.random() < 0.7:
            others = [one for one in self.metals if set(one.numbers) - set(atoms.numbers)] or [atoms]
            pool = atoms + others[self.random.integers(len(others))]
            _, elements, counts = np.unique(pool.numbers, return_inverse=True, return_counts=True)
            chances = (self.random.dirichlet(np.full(len(counts), 1.5)) / counts)[elements]
            new = pool[self.random.choice(len(pool), len(atoms), p=chances)]
        scale = BONDS[new.numbers].mean() / BONDS[atoms.numbers].mean()  # Vegard's law
        new.positions, new.cell = scale * atoms.positions, scale * atoms.cell.array
        return new

    def _with_vacancy(self, atoms: Atoms) -> Atoms:
        count = 2 if len(atoms) > 16 and self.random.random() < 0.3 else 1
        return atoms[np.sort(self.random.permutation(len(atoms))[count:])]

    def _with_interstitial(self, atoms: Atoms) -> Atoms:
        extra, places = atoms[[self.random.integers(len(atoms))]], self.random.random((50, 3)) @ atoms.cell
        extra.positions[:] = places[get_distances(places, atoms.positions, atoms.cell, True)[1].min(axis=1).argmax()]
        return atoms + extra


def _tagged(atoms: Atoms, parent: Atoms, kind: str) -> Atoms:
    if kind == "bulk" and not _is_bulk(atoms):
        kind = "clusters" if has_vacuum(atoms).all() else "surfaces"
    atoms.info = parent.info | {KIND: kind}
    return atoms


def _is_bulk(atoms: Atoms) -> bool:
    return not has_vacuum(atoms).any()


def _may_change(atoms: Atoms) -> bool:
    """Return whether atoms may come and go. The total charge and spin, and fixed atoms, belong to this very cell."""
    return not atoms.constraints and (atoms.info.get("charge", 0), atoms.info.get("spin", 1)) == (0, 1)


def _is_molecular(atoms: Atoms) -> bool:
    """Return whether the bonds make finite fragments, of which eight cells have eight times as many."""

    def fragments(cell: Atoms) -> int:
        pairs, ratios = contacts(cell, BONDED)
        bonds = pairs[ratios < BONDED]
        return connected_components(coo_array((np.ones(len(bonds)), tuple(bonds.T)), (len(cell),) * 2))[0]

    return fragments(atoms.repeat(2)) == 8 * fragments(atoms) < 8 * len(atoms)
