"""Run short molecular dynamics, to check that the energy is conserved and the structure survives heat."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from ase import Atoms, units
from ase.data import covalent_radii
from scipy.sparse.csgraph import connected_components

from mlip.core.errors import UserError
from mlip.core.findings import Finding, Level
from mlip.core.text import counted
from mlip.evaluation.plots import Chart
from mlip.evaluation.properties.samples import Value
from mlip.evaluation.properties.shapes import has_vacuum
from mlip.evaluation.verdict import cut_short, grade
from mlip.graph.neighbors import search_pairs

COLLAPSED, BONDED, BROKEN, LOST = 0.5, 1.25, 1.6, 2.0  # distances over the sum of two covalent radii
DRIFT_LIMITS = (1.0, 10.0)  # meV/atom/ps
MONITOR_EVERY = 10  # steps between two looks at the structure
ENOUGH_STEPS = 200  # in fewer, the energy's fluctuation would be taken for a drift


def check_conservation(atoms: Atoms, steps: int, seconds: float, kelvin: float = 300) -> tuple[Finding, list[Chart]]:
    """Measure the drift of the energy in NVE dynamics. `atoms` needs a calculator, and is moved."""
    from ase.md.verlet import VelocityVerlet  # slow to import

    dynamics = VelocityVerlet(atoms, timestep(atoms))
    trace, mishap = _run(dynamics, StructureMonitor(atoms, kelvin), steps, seconds, atoms.get_total_energy)
    trace[:, 1] = 1000 * (trace[:, 1] - trace[:1, 1]) / len(atoms)
    charts = [Chart("Total energy in NVE dynamics", "time (ps)", "change (meV/atom)", {"": trace})]
    if mishap:
        return Finding(mishap.level, f"NVE dynamics from {kelvin:g} K {mishap.text}."), charts
    if len(trace) <= min(steps, ENOUGH_STEPS):
        finding = Finding(Level.INCOMPLETE, f"NVE dynamics from {kelvin:g} K was too short to show a drift.")
    else:
        drift, span = np.polyfit(trace[:, 0], trace[:, 1], 1)[0], f"{trace[-1, 0]:.3g} ps"
        text = f"The energy drifts by {drift:.2g} meV/atom/ps in {span} of NVE dynamics from {kelvin:g} K."
        finding = Finding(grade(abs(drift), DRIFT_LIMITS), text, [Value("drift", "meV/atom/ps", drift)])
    return _unless_cut_short(finding, trace, steps), charts


def check_heating(
    atoms: Atoms, steps: int, seconds: float, kelvin: float = 600, kind: "type[StructureMonitor] | None" = None
) -> tuple[Finding, list[Chart]]:
    from ase.md.langevin import Langevin

    monitor, random = (kind or StructureMonitor)(atoms, kelvin), np.random.default_rng(1)
    step, title = monitor.stride * timestep(atoms), f"{monitor.subject} at {kelvin:g} K"
    dynamics = Langevin(atoms, step, temperature_K=kelvin, friction=monitor.friction, fixcm=False, rng=random)
    trace, mishap = _run(dynamics, monitor, steps, seconds, atoms.get_temperature)
    charts = [Chart(title, "time (ps)", "temperature (K)", {"": trace})]
    survived = [Value("time", "ps", trace[-1, 0]), Value("temperature", "K", kelvin)]
    if mishap:
        return Finding(mishap.level, f"{title} {mishap.text}.", survived), charts
    finding = Finding(Level.PASS, f"{monitor.success} in {trace[-1, 0]:.3g} ps at {kelvin:g} K.", survived)
    return _unless_cut_short(finding, trace, steps), charts


def _unless_cut_short(finding: Finding, trace: np.ndarray, steps: int) -> Finding:
    taken = len(trace) - 1
    return finding if taken == steps else cut_short(finding, f"time ran out after {taken:,} of {steps:,} steps")


class StructureMonitor:
    """This monitor compares a moving structure with how it began."""

    subject, success = "Dynamics", "No collapse and no broken bond"
    stride, friction = 1, 0.01 / units.fs  # the stride multiplies the time step

    def __init__(self, atoms: Atoms, kelvin: float) -> None:
        self.atoms, self.kelvin = atoms, kelvin
        pairs, ratios = contacts(self.atoms, BROKEN)
        bonds = pairs[ratios < BONDED]
        self.bonded_atoms = set(bonds.ravel().tolist())
        # A proton may hop, and a liquid or a surface may change its bonds; the skeleton of a molecule should not.
        skeleton = (atoms.numbers[bonds] > 1).all(1) & has_vacuum(atoms).all()
        self.skeleton = set(map(tuple, bonds[skeleton].tolist()))

    def mishap(self) -> Finding | None:
        if not self.atoms.get_temperature() < 20 * self.kelvin:
            return Finding(Level.FAIL, "blew up")
        pairs, ratios = contacts(self.atoms, BROKEN)
        if ratios.min(initial=1) < COLLAPSED:
            return Finding(Level.FAIL, f"collapsed atoms {self._names(*pairs[ratios.argmin()])}")
        return self._damage(pairs[ratios < BROKEN])

    def _damage(self, held: np.ndarray) -> Finding | None:
        if loose := self.bonded_atoms - set(held.ravel().tolist()):
            return Finding(Level.CAUTION, f"broke atom {self._names(min(loose))} loose")
        if self.skeleton and (broken := self.skeleton - set(map(tuple, held.tolist()))):
            return Finding(Level.CAUTION, f"broke the bond of atoms {self._names(*min(broken))}")
        return None

    def _names(self, *indices: int) -> str:
        return " and ".join(f"{index} ({self.atoms.symbols[index]})" for index in indices)


class ParticleMonitor(StructureMonitor):
    """This monitor lets a particle melt, but no atom leave it."""

    subject, success = "A particle", "No atom left a particle"
    stride, friction = 2, 0.002 / units.fs  # more friction would hold back an atom that leaves

    def _damage(self, held: np.ndarray) -> Finding | None:
        lost = int((~largest_fragment(self.atoms, LOST)).sum())
        return Finding(Level.CAUTION, f"lost {counted(lost, 'atom')} of {len(self.atoms)}") if lost else None


def bond_matrix(atoms: Atoms, within: float) -> np.ndarray:
    """Return which atoms are `within` so many times the sum of their covalent radii, `[atoms, atoms]`."""
    radii = covalent_radii[atoms.numbers]
    return np.linalg.norm(atoms.positions[:, None] - atoms.positions, axis=2) < within * (radii[:, None] + radii)


def largest_fragment(atoms: Atoms, within: float) -> np.ndarray:
    """Return which atoms belong to the largest fragment that such bonds join, `[atoms]`."""
    fragments = connected_components(bond_matrix(atoms, within))[1]
    return fragments == np.bincount(fragments).argmax()


def contacts(atoms: Atoms, within: float) -> tuple[np.ndarray, np.ndarray]:
    """Return sorted pairs of atoms, and each one's distance over the sum of its covalent radii, up to `within`."""
    radii = covalent_radii[atoms.numbers]
    pairs, _, distances = search_pairs(atoms.positions, atoms.cell.array, atoms.pbc, 2 * within * radii.max())
    return np.sort(pairs, axis=1), distances / radii[pairs].sum(1)


def timestep(atoms: Atoms) -> float:
    """Return the time step: 0.5 fs with hydrogen, and up to 2 fs for heavier atoms."""
    return float(np.clip(np.floor(np.sqrt(atoms.get_masses().min())) / 2, 0.5, 2)) * units.fs


def _run(
    dynamics: Any, monitor: StructureMonitor, steps: int, seconds: float, observe: Callable[[], float]
) -> tuple[np.ndarray, Finding | None]:
    """Return the time in ps and `observe()` at the start and after each step, `[points, 2]`, and any fatal mishap."""
    atoms, deadline = dynamics.atoms, time.monotonic() + seconds
    widths = np.sqrt(atoms.get_masses() * units.kB * monitor.kelvin)[:, None]
    atoms.set_momenta(widths * np.random.default_rng(0).standard_normal((len(atoms), 3)))
    trace, mishap = [(0.0, observe())], None
    for step in range(1, steps + 1):
        try:
            dynamics.step()
            trace.append((step * dynamics.dt / (1000 * units.fs), observe()))
            mishap = None if step % MONITOR_EVERY else monitor.mishap()
        except UserError:  # the neighbour search refuses atoms that are at NaN, or have flown off
            mishap = Finding(Level.FAIL, "blew up")
        if mishap:
            return np.array(trace), Finding(mishap.level, f"{mishap.text} after {trace[-1][0]:.3g} ps")
        if time.monotonic() > deadline:
            break
    return np.array(trace), None
