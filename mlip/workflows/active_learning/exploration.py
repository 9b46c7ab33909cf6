"""Run Langevin dynamics with a model that may be poor. A walker that goes wrong starts again from another frame."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from ase import Atoms, units

from mlip.core.errors import UserError
from mlip.evaluation.checks.dynamics import contacts, has_vacuum, timestep
from mlip.integrations.model import Model
from mlip.workflows.teaching.structures import ORIGIN

LEAST_WALKERS = 8
WALKERS_AT_ONCE = 32  # small structures cost much less in one call than in a call each
SAMPLE_EVERY = 20  # steps
FRICTION = 0.01  # in a step
STRAIN = 0.04  # the largest change of a crystal's size at the start; its shape changes by half as much
RATTLE = 0.01  # Å
# Distances over the sum of two covalent radii.
COLLAPSED, BONDED, LOOSE = 0.7, 1.25, 2.0
# An atom with more kinetic energy than so many kT and eV has fallen into a hole of the model.
HOTTEST_KT, HOTTEST_EV = 30, 2.0
_INHERITED = ("head", "charge", "spin", "config_type")


class Walker:
    """A walker follows one trajectory, by the BAOAB splitting of Leimkuhler and Matthews."""

    def __init__(self, start: Atoms, kelvin: float, random: np.random.Generator) -> None:
        self.atoms, self.kelvin, self.random, self.steps = start.copy(), kelvin, random, 0
        self.masses, self.timestep = start.get_masses()[:, None], timestep(start)
        self.is_free = np.ones((len(start), 1), bool)
        for constraint in start.constraints:
            self.is_free[constraint.index] = False
        nearest = _nearest_contacts(start)
        self.is_bonded = nearest < BONDED
        self.closest = min(COLLAPSED, 0.85 * nearest.min())  # the data itself may be compressed
        self._disturb()
        self.velocities = self._thermal_velocities()

    def step(self, forces: np.ndarray) -> bool:
        """Take a step under these forces. Return False if the trajectory has gone wrong."""
        # The half kick that ends one step and the one that begins the next are taken together.
        self.velocities += (self.timestep if self.steps else self.timestep / 2) * self.is_free * forces / self.masses
        hottest = (self.masses * np.square(self.velocities)).sum(axis=1).max() / 2
        if not hottest < HOTTEST_KT * units.kB * self.kelvin + HOTTEST_EV:  # also if it is NaN
            return False
        kept, before = np.exp(-FRICTION), self.velocities
        self.velocities = kept * before + np.sqrt(1 - kept**2) * self._thermal_velocities()
        self.atoms.positions += self.timestep * (before + self.velocities) / 2
        self.steps += 1
        return not self.is_due or self._is_sound()

    @property
    def is_due(self) -> bool:
        return self.steps % SAMPLE_EVERY == 0

    def sample(self) -> Atoms:
        sample, info = self.atoms.copy(), self.atoms.info
        sample.info = {key: info[key] for key in _INHERITED if key in info}
        sample.info[ORIGIN] = f"{self.steps} steps at {self.kelvin:g} K from {info[ORIGIN]}"
        return sample

    def _disturb(self) -> None:
        """Strain and rattle the start. Dynamics keeps the cell, so only this lets a crystal visit other shapes."""
        atoms, is_solid = self.atoms, ~has_vacuum(self.atoms)
        if is_solid.any():
            shear = self.random.uniform(-STRAIN / 2, STRAIN / 2, (3, 3))
            strain = self.random.uniform(-STRAIN, STRAIN) * np.eye(3) + (shear + shear.T) / 2
            vectors = atoms.cell.array[is_solid]
            onto_solid = np.linalg.pinv(vectors) @ vectors  # a slab is strained in its plane
            deformation = np.eye(3) + onto_solid @ strain @ onto_solid
            atoms.cell.array[:], atoms.positions = atoms.cell.array @ deformation, atoms.positions @ deformation
        atoms.positions += self.is_free * self.random.normal(0, RATTLE, (len(atoms), 3))

    def _thermal_velocities(self) -> np.ndarray:
        widths = self.is_free * np.sqrt(units.kB * self.kelvin / self.masses)
        return widths * self.random.standard_normal((len(self.atoms), 3))

    def _is_sound(self) -> bool:
        """Return whether no atoms have collapsed or flown off, which would not be worth a DFT calculation."""
        nearest = _nearest_contacts(self.atoms)
        return bool(nearest.min() > self.closest and nearest[self.is_bonded].max(initial=0) < LOOSE)


@dataclass
class Exploration:
    model: Model
    head: str | None
    next_start: Callable[[], Atoms]
    kelvin: float
    random: np.random.Generator
    restarts: int = 0  # so far

    def samples(self, walkers: int, steps: int) -> Iterator[Atoms]:
        """Yield frames of the walkers. Each one's start counts, so even a model that fails at once gives some."""
        walkers = max(walkers, LEAST_WALKERS)
        for first in range(0, walkers, WALKERS_AT_ONCE):
            group = [self._new_walker() for _ in range(min(WALKERS_AT_ONCE, walkers - first))]
            yield from (walker.sample() for walker in group)
            for _ in range(steps):
                yield from self._step(group)

    def _step(self, group: list[Walker]) -> Iterator[Atoms]:
        for place, forces in enumerate(self._forces([walker.atoms for walker in group])):
            if not group[place].step(forces):
                group[place] = self._new_walker()
                self.restarts += 1
            elif group[place].is_due:
                yield group[place].sample()

    def _new_walker(self) -> Walker:
        return Walker(self.next_start(), self.kelvin, self.random)

    def _forces(self, structures: list[Atoms]) -> list[np.ndarray]:
        """Return each structure's forces, which are NaN if it is refused, as when its atoms have come to coincide."""
        try:
            return [results["forces"] for results in self.model.predict(structures, head=self.head)]
        except UserError:
            if len(structures) == 1:
                return [np.full((len(structures[0]), 3), np.nan)]
            return [forces for atoms in structures for forces in self._forces([atoms])]


def _nearest_contacts(atoms: Atoms) -> np.ndarray:
    """Return each atom's distance to its nearest neighbour over the sum of their covalent radii, up to LOOSE."""
    (pairs, ratios), nearest = contacts(atoms, LOOSE), np.full(len(atoms), LOOSE)
    np.minimum.at(nearest, pairs, ratios[:, None])
    return nearest
