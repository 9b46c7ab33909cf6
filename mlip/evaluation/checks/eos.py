"""Check the equation of state of a solid."""

import time
from typing import NamedTuple

import numpy as np
from ase import Atoms, units

from mlip.core.errors import UserError
from mlip.core.findings import Finding, Level
from mlip.evaluation.plots import Chart
from mlip.evaluation.properties.samples import Value
from mlip.evaluation.verdict import cut_short

SCALES = np.linspace(0.94, 1.06, 9)  # multiples of the relaxed volume
VOLUME_LIMIT = 0.25  # a relaxation that changes the volume by more has left the data behind


class EosFit(NamedTuple):
    volume: float  # Å³/atom
    bulk_modulus: float  # GPa


def fit_eos(curve: np.ndarray) -> EosFit | None:
    """Fit volumes and energies, `[points, 2]`. Return None unless they have one minimum inside their range.

    The third-order Birch–Murnaghan equation is a cubic in volume^(-2/3), so the fit is linear.
    """
    volumes, energies = curve.T
    slopes = np.sign(np.diff(energies))
    if not (slopes[0] < 0 < slopes[-1] and (np.diff(slopes) >= 0).all()):
        return None
    cubic = np.polynomial.Polynomial.fit(volumes ** (-2 / 3), energies, 3)
    grid = np.linspace(cubic.domain[0], cubic.domain[1], 10_001)
    lowest = grid[cubic(grid).argmin()]
    return EosFit(lowest**-1.5, 4 / 9 * cubic.deriv(2)(lowest) * lowest**3.5 / units.GPa)


def volume_curve(atoms: Atoms, seconds: float) -> tuple[np.ndarray, bool]:
    """Relax `atoms` with its cell and scale it. Return Å³/atom and eV/atom, `[points, 2]`, and whether it converged."""
    from ase.filters import UnitCellFilter  # slow to import
    from ase.optimize import BFGS, FIRE

    deadline, start, relaxed = time.monotonic() + seconds, atoms.get_volume(), False
    cell = UnitCellFilter(atoms, cell_factor=max(len(atoms), 20))  # so that a step strains by 1% at most
    optimizer = BFGS if len(atoms) <= 250 else FIRE  # one step of BFGS takes a time cubic in the atoms
    for relaxed in optimizer(cell, logfile=None).irun(fmax=0.002, steps=300):
        if relaxed or time.monotonic() > deadline or not abs(atoms.get_volume() / start - 1) < VOLUME_LIMIT:
            break
    curve, scaled = [], atoms.copy()
    for scale in SCALES:
        scaled.set_cell(atoms.cell * scale ** (1 / 3), scale_atoms=True)
        curve.append((scaled.get_volume(), atoms.calc.get_potential_energy(scaled)))
    return np.array(curve) / len(atoms), bool(relaxed)


def check_eos(atoms: Atoms, seconds: float) -> tuple[Finding, list[Chart]]:
    """Judge the equation of state. `atoms` needs a calculator, and is relaxed in place."""
    start = atoms.get_volume()
    try:
        curve, relaxed = volume_curve(atoms, seconds)
    except (UserError, ValueError):  # the cell or the positions became NaN
        return Finding(Level.FAIL, "Relaxing the cell blew it up, so there is no equation of state."), []
    points = np.column_stack([curve[:, 0], 1000 * (curve[:, 1] - curve[:, 1].min())])
    charts = [Chart("Equation of state", "volume (Å³/atom)", "energy (meV/atom)", {"": points})]
    change, fit = atoms.get_volume() / start - 1, fit_eos(curve)
    if not abs(change) < VOLUME_LIMIT:
        return Finding(Level.FAIL, f"Relaxing the cell changed its volume by {change:+.0%}, and was stopped."), charts
    if fit is None:  # that is no fault around a cell that is not yet relaxed
        finding = Finding(Level.FAIL if relaxed else Level.INCOMPLETE, "The equation of state has no single minimum.")
    else:
        lengths = " × ".join(f"{length:.3f}" for length in atoms.cell.lengths())
        volume = f"{fit.volume:.2f} Å³/atom (cell {lengths} Å)"
        values = [Value("volume", "Å³/atom", fit.volume), Value("bulk modulus", "GPa", fit.bulk_modulus)]
        text = f"Equation of state: {volume}, bulk modulus {fit.bulk_modulus:.0f} GPa."
        finding = Finding(Level.PASS, text, values)
    return finding if relaxed else cut_short(finding, "the relaxation ran out of time or of steps"), charts
