"""Check how an element's crystal changes: by a vacancy's hop, by an interstitial, by slip, or into another phase."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from ase import Atoms
from ase.build import bulk
from ase.constraints import FixedLine
from ase.data import reference_states
from ase.mep import NEB
from ase.optimize import FIRE

from mlip.core.findings import Finding, Level
from mlip.core.outputs import FORCES_UNCERTAINTY
from mlip.evaluation.checks.property_checks import Result, listed
from mlip.evaluation.plots import Chart
from mlip.evaluation.properties.crystal import Crystal, shortest_distance
from mlip.evaluation.properties.defects import WIDTH, energy_per_atom
from mlip.evaluation.properties.probe import MOST_STEPS, Probe, Unfinished, nudged, relaxed
from mlip.evaluation.properties.samples import Value
from mlip.evaluation.properties.shapes import J_PER_M2
from mlip.evaluation.verdict import grade

FMAX = 0.03  # eV/Å
IMAGES, SHIFTS, LAYERS = 7, 11, 8  # of a hop with its ends; of a slip; primitive cells from one fault to the next
DUMBBELLS = {"⟨100⟩": (1, 0, 0), "⟨110⟩": (1, 1, 0), "⟨111⟩": (1, 1, 1)}
PHASES = {(229, 1): "bcc", (225, 1): "fcc", (194, 2): "hcp", (227, 2): "diamond", (221, 1): "sc"}  # space group, atoms
# The first two vectors of ASE's primitive cell span the plane of slip, and these multiples of them are the slip.
SLIPS = {"bcc": (1, 0), "fcc": (1 / 3, 1 / 3), "hcp": (-1 / 3, 1 / 3), "diamond": (1, 0)}
LOWER_FAULT = 0.02  # J/m² below the perfect crystal
LOWER_PHASE = 0.01, 0.1  # eV/atom below the data's crystal: caution, and failure if that crystal is nature's


@dataclass(frozen=True)
class Paths:
    crystal: Crystal
    limit: float | None  # eV/Å: a model that expects a larger force error only guesses. None if it has no uncertainty.

    @property
    def phase(self) -> str:
        return PHASES.get((self.crystal.number, len(self.crystal.primitive)), "")

    def check_migration(self, probe: Probe) -> Result:
        """Find the barrier of the nearest atom's hop into a vacancy, by a band with a climbing image."""
        whole = self.crystal.supercell(WIDTH)
        vectors = whole.get_distances(0, range(1, len(whole)), mic=True, vector=True)
        before, after, nearest = nudged(whole)[1:], nudged(whole)[1:], np.linalg.norm(vectors, axis=1).argmin()
        after.positions[nearest] -= vectors[nearest]
        before = relaxed(before, probe, FMAX)
        images = [*(before.copy() for _ in range(IMAGES - 1)), relaxed(after, probe, FMAX)]
        for image in images:
            image.calc = Probe(probe, math.inf, {})  # each image must keep its own results
        band = NEB(images, climb=True, method="improvedtangent")
        band.interpolate()
        if not FIRE(band, logfile=None).run(fmax=2 * FMAX, steps=MOST_STEPS):
            raise Unfinished(f"the band had not converged in {MOST_STEPS} steps")
        energies = _excess(images, before, probe)
        barrier = Value("barrier", "eV", np.ptp(energies))
        finding = Finding(Level.PASS, f"A vacancy hops over a barrier of {barrier.model:.2f} eV.", [barrier])
        return self._with_uncertainty(finding, "Hop of a vacancy", images, energies)

    def check_interstitial(self, probe: Probe) -> Result:
        """Relax two atoms that share a site along each of `DUMBBELLS`, in a fixed cell."""
        whole, structures, arm = self.crystal.supercell(WIDTH), [], 0.4 * self.crystal.bond
        for direction in DUMBBELLS.values():
            crowded = whole + whole[:1]
            crowded.positions[[0, -1]] += np.outer([arm, -arm], direction) / np.linalg.norm(direction)
            structures.append(relaxed(crowded, probe, FMAX))
        energies = _excess(structures, whole, probe)
        values = [Value(name, "eV", energy) for name, energy in zip(DUMBBELLS, energies, strict=True)]
        level, verb = (Level.PASS, "costs") if energies.min() > 0 else (Level.FAIL, "lowers the crystal's energy")
        finding = Finding(level, f"An interstitial dumbbell {verb}: {listed(values)}.", values)
        return self._with_uncertainty(finding, "Interstitials", structures, energies, list(DUMBBELLS))

    def check_stacking_fault(self, probe: Probe) -> Result:
        """Let the densest plane slip, while the atoms relax along its normal in a fixed cell."""
        (a, _, c), slip = self.crystal.conventional.cell.lengths(), SLIPS[self.phase]
        whole, structures = bulk(self.crystal.primitive.symbols[0], self.phase, a, c=c).repeat((1, 1, LAYERS)), []
        whole.set_constraint(FixedLine(range(len(whole)), normal := np.cross(*whole.cell[:2])))
        for share in np.linspace(0, 1, SHIFTS):
            slipped = whole.copy()
            slipped.cell[2] += share * (slip @ whole.cell[:2])
            structures.append(relaxed(slipped, probe, FMAX / 3))
        energies = _excess(structures, whole, probe) / np.linalg.norm(normal) / J_PER_M2
        values = [Value("unstable", "J/m²", energies.max())]
        values += [Value("intrinsic", "J/m²", energies[-1])] if slip[1] else []  # a whole slip restores the crystal
        level, doubt = (Level.PASS, "") if energies.min() > -LOWER_FAULT else (Level.CAUTION, " Slip gains energy.")
        finding = Finding(level, f"Stacking faults: {listed(values)}.{doubt}", values)
        return self._with_uncertainty(finding, "Stacking fault", structures, energies)

    def check_phases(self, probe: Probe) -> Result:
        """Relax the cell of each of `PHASES` from the best of several sizes, and compare it with the crystal."""
        own, names, structures = self.crystal.primitive, list(PHASES.values()), []
        for name in names:
            scale = 3 * self.crystal.bond / shortest_distance(bulk("X", name, 3))
            cells = [bulk(own.symbols[0], name, scale * size) for size in np.linspace(0.85, 1.25, 9)]
            structures.append(relaxed(min(cells, key=probe.get_potential_energy), probe, FMAX / 10, with_cell=True))
        energies = _excess(structures, own, probe) / [len(atoms) for atoms in structures]
        values = [Value(name, "eV/atom", energy) for name, energy in zip(names, energies, strict=True)]
        is_natural = self.phase == (reference_states[own.numbers[0]] or {}).get("symmetry")
        level = min(grade(-energies.min(), LOWER_PHASE), Level.FAIL if is_natural else Level.CAUTION)
        doubt = f" The model prefers {names[energies.argmin()]} to the data's crystal." if level > Level.PASS else ""
        finding = Finding(level, f"Phases above {self.crystal.name}: {listed(values)}.{doubt}", values)
        return self._with_uncertainty(finding, "Competing phases", structures, energies, names)

    def _with_uncertainty(
        self, finding: Finding, title: str, structures: Sequence[Atoms], energies: np.ndarray, names: Sequence[str] = ()
    ) -> Result:
        """Add the chart, and what the model knows of the `structures`. They are rivals if they have `names`."""
        level, text, values, rows = finding.level, finding.text, list(finding.values), {"energy": energies}
        if self.limit:
            errors = np.array([atoms.calc.get_property(FORCES_UNCERTAINTY, atoms).max() for atoms in structures])
            rows |= {"uncertainty": errors, "its limit": np.full(len(errors), self.limit)}
            values.append(Value("uncertainty", "eV/Å", errors.max()))
            text += f" The model expects force errors of up to {errors.max():.2f} eV/Å there."
            if (is_guessed := errors > self.limit).any():
                guessed = ", ".join(itertools.compress(names, is_guessed)) or "this result"
                text += f" Do not trust {guessed}: beyond {self.limit:.2f} eV/Å the model has left what it knows."
                if not names or is_guessed[energies.argmin()]:  # few sets have every rival, and only the lowest occurs
                    level = max(level, Level.CAUTION)
        places = np.linspace(0, 1, len(energies))
        series = {name: np.column_stack([places, row]) for name, row in rows.items()}
        labels = "structure" if names else "share of the way", f"energy ({values[0].unit})"
        ticks = list(zip(places, names, strict=False))
        return Finding(level, text, values), [Chart(title, *labels, series, "path", x_ticks=ticks)]


def _excess(structures: Sequence[Atoms], reference: Atoms, probe: Probe) -> np.ndarray:
    """Return each structure's energy in eV above as many atoms of the `reference`."""
    per_atom = energy_per_atom(reference, probe)
    return np.array([atoms.get_potential_energy() - len(atoms) * per_atom for atoms in structures])
