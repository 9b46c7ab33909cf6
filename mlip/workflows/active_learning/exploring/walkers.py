"""Run dynamics at constant pressure with a model that may be poor. A walker that goes wrong makes way for a new one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from ase import Atoms, units
from ase.data import covalent_radii
from ase.stress import voigt_6_to_full_3x3_stress

from mlip.config.learning import LearnConfig
from mlip.core.errors import UserError
from mlip.core.outputs import FORCES_UNCERTAINTY
from mlip.evaluation.checks.dynamics import contacts, timestep
from mlip.evaluation.properties.shapes import has_vacuum
from mlip.integrations.model import Model
from mlip.workflows.teaching.structures import KIND, ORIGIN, TEMPERATURE

LEAST_WALKERS = 12
WALKERS_AT_ONCE = 32  # small structures cost much less in one call than in a call each
SAMPLE_EVERY = 20  # steps
SETTLING, MELTING = 0.15, 0.6  # the shares of its steps in which a walker gives no frame, since it relaxes or is heated
FRICTION, DAMPING = 0.01, 0.1  # in a step. The larger one is for the cell, and for atoms that settle
# A small crystal needs this much more heat than its melting point, to melt within a picosecond.
OVERHEATING, COOLEST_MELT = 2.0, 0.6  # times the highest temperature
MOLTEN = 0.6  # the atoms' RMS displacement, over the distance between neighbours
# A spring, in eV/atom, pulls a cell toward a random shear. It strains a solid, and keeps a liquid's cell in shape.
SHEAR, SPRING = 0.04, 1.5
PRESSURE_MARGIN = 3.5  # GPa beyond the asked range, by the model. A small hot cell swings by about so much
# Distances over the sum of two covalent radii.
COLLAPSED, BONDED, LOOSE = 0.7, 1.25, 2.0
# An atom with more kinetic energy than so many kT and eV has fallen into a hole of the model.
HOTTEST_KT, HOTTEST_EV = 30, 2.0
LEAST_DOUBT, GRACE = 1.0, 10  # eV/Å of uncertainty that end a walker, and the steps in which its start may relax
PUSH = 0.22  # of a bond
BOILED = 0.7  # the logarithm of the volume's growth
_INHERITED = ("head", "charge", "spin", "config_type")


class Walker:
    """A walker follows one trajectory, by the BAOAB splitting of Leimkuhler and Matthews. So does its cell's strain."""

    def __init__(self, start: Atoms, learn: LearnConfig, random: np.random.Generator) -> None:
        self.atoms, self.learn, self.random, self.steps = rattled(start, 0.004, random), learn, random, 0
        self.masses, self.timestep = start.get_masses()[:, None], 2 * timestep(start)
        self.is_free, self.is_bulk = _is_free(start), not has_vacuum(start).any()
        nearest = nearest_contacts(start)
        self.is_bonded = nearest < BONDED
        self.closest = min(COLLAPSED, 0.85 * nearest.min())  # the data itself may be compressed

        self.kind, (low, high) = start.info[KIND], learn.temperatures
        self.is_melting, self.settled_at = self.kind == "liquid", SETTLING * learn.steps
        self.kelvin = random.uniform(max(low, COOLEST_MELT * high) if self.is_melting else low, high)
        self.velocities, self.moves = self._thermal_velocities(), np.zeros((len(start), 3))

        self.onto_solid = _onto_solid(start)
        self.pressure = random.uniform(*learn.pressures) * units.GPa * self.is_bulk
        self.strain, self.strain_rate, self.shear = np.zeros((3, 3)), np.zeros((3, 3)), SHEAR * self._random_strain()
        # With this inertia, the cell rings some times faster than sound crosses it.
        self.inertia = 0.1 * self.masses.sum() * (15 * len(start)) ** (2 / 3)

    @property
    def heat(self) -> float:
        """Return kT, in eV."""
        return units.kB * (OVERHEATING * self.learn.temperatures[1] if self.is_melting else self.kelvin)

    def step(self, results: Mapping[str, Any]) -> bool:
        """Take a step under the model's results. Return False if the trajectory has gone wrong."""
        # The half kick that ends one step and the one that begins the next are taken together.
        kick = self.timestep if self.steps else self.timestep / 2
        self.velocities += kick * self.is_free * results["forces"] / self.masses
        hottest = (self.masses * np.square(self.velocities)).sum(axis=1).max() / 2
        if not hottest < HOTTEST_KT * self.heat + HOTTEST_EV:  # also if it is NaN
            return False
        kept, before = np.exp(-(DAMPING if self.steps < self.settled_at else FRICTION)), self.velocities
        self.velocities = kept * before + np.sqrt(1 - kept**2) * self._thermal_velocities()
        self.atoms.positions += (move := self.timestep * (before + self.velocities) / 2)
        self.moves += move
        if "stress" in results and self.onto_solid.any():
            self._move_cell(voigt_6_to_full_3x3_stress(results["stress"]), kick)
        self.steps += 1
        return np.trace(self.strain) < BOILED and (not self.is_due or self.is_sound())

    @property
    def is_due(self) -> bool:
        return self.steps > 0 and self.steps % min(SAMPLE_EVERY, self.learn.steps // 4 + 1) == 0

    def look(self, results: Mapping[str, Any]) -> Atoms | None:
        """Notice if it has melted, and return the frame of these results if that is at the asked conditions."""
        if self.is_bulk and (self.is_melting or self.kind == "bulk"):
            spacing = (self.atoms.cell.volume / len(self.atoms)) ** (1 / 3)
            is_molten = np.sqrt(self.moves.var(axis=0).sum()) > MOLTEN * spacing
            self.kind = "liquid" if is_molten else "bulk"
            if self.is_melting and (is_molten or self.steps > MELTING * self.learn.steps):
                self.is_melting, self.settled_at = False, self.steps + SETTLING * self.learn.steps
        is_ready = not self.is_melting and self.steps >= self.settled_at
        return self.frame() if is_ready and abs(self.overpressure(results)) < PRESSURE_MARGIN else None

    def overpressure(self, results: Mapping[str, Any]) -> float:
        """Return by how many GPa a bulk cell is above the asked range, or with a minus sign below it."""
        if not self.is_bulk or "stress" not in results:
            return 0.0
        return (pressure := -results["stress"][:3].mean() / units.GPa) - np.clip(pressure, *self.learn.pressures)

    def frame(self) -> Atoms:
        frame = as_frame(self.atoms, self.kind, f"{self.steps} steps at {(kelvin := round(self.heat / units.kB))} K")
        frame.info[TEMPERATURE] = kelvin
        return frame

    def _move_cell(self, stress: np.ndarray, kick: float) -> None:
        atoms, solid, count = self.atoms, self.onto_solid, len(self.atoms)
        force = (count * self.heat - self.pressure * atoms.cell.volume) * np.eye(3) - atoms.cell.volume * stress
        stretch = self.strain - self.shear
        force -= count * SPRING * (stretch - solid * np.trace(stretch) / np.trace(solid))
        before, kept = self.strain_rate + kick * solid @ force @ solid / self.inertia, np.exp(-DAMPING)
        self.strain_rate = kept * before + np.sqrt((1 - kept**2) * self.heat / self.inertia) * self._random_strain()
        self.strain += (change := self.timestep * (before + self.strain_rate) / 2)
        _deform(atoms, change)

    def _random_strain(self) -> np.ndarray:
        noise = self.random.standard_normal((3, 3))
        return self.onto_solid @ (noise + noise.T) @ self.onto_solid / 2

    def _thermal_velocities(self) -> np.ndarray:
        return self.is_free * np.sqrt(self.heat / self.masses) * self.random.standard_normal((len(self.atoms), 3))

    def is_sound(self) -> bool:
        """Return whether no atoms have collapsed or flown off, which would not be worth a DFT calculation."""
        nearest = nearest_contacts(self.atoms)
        return bool(nearest.min() > self.closest and nearest[self.is_bonded].max(initial=0) < LOOSE)


@dataclass
class Exploration:
    model: Model
    head: str | None
    starts: Iterator[Atoms]
    learn: LearnConfig
    random: np.random.Generator
    typical_force: float  # eV/Å, in the model's training frames
    restarts: int = 0  # so far

    def samples(self) -> Iterator[Atoms]:
        walkers = max(self.learn.frames, LEAST_WALKERS)
        for first in range(0, walkers, WALKERS_AT_ONCE):
            group = [self._new_walker() for _ in range(min(WALKERS_AT_ONCE, walkers - first))]
            for _ in range(self.learn.steps + 1):
                yield from self._step(group)

    def _step(self, group: list[Walker]) -> Iterator[Atoms]:
        for place, results in enumerate(self._results([walker.atoms for walker in group])):
            walker, doubt = group[place], np.max(results.get(FORCES_UNCERTAINTY, 0))
            # Where the model begins to guess, a label teaches it the most. What follows would be its own invention.
            is_lost = walker.steps >= GRACE and doubt > max(self.typical_force, LEAST_DOUBT)
            if is_lost and walker.is_sound() and walker.overpressure(results) < PRESSURE_MARGIN:
                yield walker.frame()
            elif not is_lost and walker.is_due and (frame := walker.look(results)):
                yield frame
            if is_lost or not walker.step(results):
                group[place] = self._new_walker()
                self.restarts += 1

    def _new_walker(self) -> Walker:
        return Walker(next(self.starts), self.learn, self.random)

    def _results(self, structures: list[Atoms]) -> list[dict[str, Any]]:
        """Return each structure's results. Its forces are NaN if it is refused, as when its atoms coincide."""
        try:
            return self.model.predict(structures, head=self.head, uncertainty=True)
        except UserError:
            if len(structures) == 1:
                return [{"forces": np.nan, "stress": np.full(6, np.nan)}]
            return [results for atoms in structures for results in self._results([atoms])]


def first_frame(start: Atoms, learn: LearnConfig, random: np.random.Generator) -> Atoms:
    """Return the start rattled and strained, about as far as heat would take it. This needs no model."""
    share = random.uniform(0.01, 0.04) * min(np.sqrt(learn.temperatures[1] / 1500), 1)
    atoms, solid, noise = rattled(start, share, random), _onto_solid(start), random.normal(0, 0.008, (3, 3))
    # A few atoms run into their neighbours, or the first model would not know of the wall and fall through it.
    pushed, ways = random.permutation(len(atoms))[: len(atoms) // 12], random.standard_normal((len(atoms), 3))
    moves = _is_free(start) * PUSH * _bonds(start) * ways / np.linalg.norm(ways, axis=1, keepdims=True)
    atoms.positions[pushed] += moves[pushed]
    growth = 10 * share**2 + 0.12 * len(pushed) / len(atoms)  # which takes away the pressure of both
    _deform(atoms, solid @ (growth * np.eye(3) + (noise + noise.T) / 2) @ solid)
    return as_frame(atoms, start.info[KIND].replace("liquid", "bulk"), "rattled")


def as_frame(atoms: Atoms, kind: str, how: str) -> Atoms:
    frame = atoms.copy()
    frame.info = {"config_type": kind} | {key: atoms.info[key] for key in _INHERITED if key in atoms.info}
    frame.info |= {KIND: kind, ORIGIN: f"{how} from {atoms.info[ORIGIN]}"}
    return frame


def rattled(start: Atoms, share: float, random: np.random.Generator) -> Atoms:
    """Return a copy whose free atoms are displaced by about this share of their bonds."""
    atoms = start.copy()
    atoms.positions += _is_free(start) * share * _bonds(start) * random.standard_normal((len(atoms), 3))
    return atoms


def _bonds(atoms: Atoms) -> np.ndarray:
    """Return about how long each atom's bonds are, `[atoms, 1]` in Å."""
    return 2 * covalent_radii[atoms.numbers, None] * min(nearest_contacts(atoms).min(), BONDED)


def nearest_contacts(atoms: Atoms) -> np.ndarray:
    """Return each atom's distance to its nearest neighbour over the sum of their covalent radii, up to LOOSE."""
    (pairs, ratios), nearest = contacts(atoms, LOOSE), np.full(len(atoms), LOOSE)
    np.minimum.at(nearest, pairs, ratios[:, None])
    return nearest


def _is_free(atoms: Atoms) -> np.ndarray:
    is_free = np.ones((len(atoms), 1), bool)
    for constraint in atoms.constraints:
        is_free[constraint.index] = False
    return is_free


def _onto_solid(atoms: Atoms) -> np.ndarray:
    """Return the projection onto the directions in which the cell may change, such as a slab's plane, `[3, 3]`."""
    vectors = atoms.cell.array * ~has_vacuum(atoms)[:, None] * (not atoms.constraints)
    return np.linalg.pinv(vectors) @ vectors


def _deform(atoms: Atoms, strain: np.ndarray) -> None:
    atoms.cell.array += atoms.cell.array @ strain
    atoms.positions += atoms.positions @ strain
