"""Find the units of a CP2K trajectory. Only the restart file names them; without it, the run's numbers must tell."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
from ase import units

from mlip.core.errors import UserError
from mlip.readers.codes.cp2k.files import Moment, Restart, TrajectoryFrame
from mlip.readers.codes.cp2k.output import Cp2kRun
from mlip.readers.codes.scanning import size_of_unit

Forces = Mapping[tuple[Moment, float], np.ndarray]  # in the file's unit, by a snapshot's moment and energy

_LENGTHS = (1.0, units.Bohr, 10.0, 0.01)  # Å
_ENERGIES = (units.Hartree, 1.0, units.kcal / units.mol, units.kJ / units.mol)  # eV
_USUAL_FORCE = units.Hartree / units.Bohr


def stated_units(restart: Restart) -> tuple[float, float]:
    """Return the units of the positions and of the forces, in Å and eV/Å."""
    return _stated(restart, "TRAJECTORY", "angstrom"), _stated(restart, "FORCES", "hartree/bohr")


def evident_units(snapshots: Sequence[TrajectoryFrame], forces: Forces, runs: Sequence[Cp2kRun]) -> tuple[float, float]:
    """Return the defaults, unless the output's first structure or the changes of the energy show other units."""
    length = _length_unit(snapshots, runs)
    # Where the cell changes, the stress does work too.
    has_fixed_cell = not any(run.kind == "CELL_OPT" or run.ensemble.startswith(("NP", "MSST")) for run in runs)
    product = _unit_of_work(snapshots, forces) if runs and has_fixed_cell else None
    if product is None or _is_near(product, (length or 1.0) * _USUAL_FORCE):
        return length or 1.0, _USUAL_FORCE
    if length:
        known = (energy / distance for energy, distance in itertools.product(_ENERGIES, _LENGTHS[:2]))
        if force := next((size for size in known if _is_near(product, size * length)), None):
            return length, force
    raise UserError(
        "the energies show that the positions or the forces are not in CP2K's default units; put the run's "
        "PROJECT-1.restart beside them, or save the &MOTION section of its input under that name"
    )


def _is_near(measured: float, size: float) -> bool:
    """Return whether a measured unit is `size`, allowing for long steps. Any two units differ by 1.9 times or more."""
    return 0.73 < measured / size < 1.37


def _stated(restart: Restart, section: str, default: str) -> float:
    name = restart.values.get(f"MOTION/PRINT/{section}/UNIT", default)
    if (size := size_of_unit(name)) is None:
        raise UserError(f"the restart file gives {section} the unit {name[:30]!r}, which is not known; use {default}")
    return size


def _length_unit(snapshots: Sequence[TrajectoryFrame], runs: Sequence[Cp2kRun]) -> float | None:
    """Return the unit in which the trajectory starts where a run did, or a step from there."""
    misses = {
        float(np.abs(size * first.vectors - run.positions).max()): size
        for first, run, size in itertools.product(snapshots[:1], runs, _LENGTHS[::-1])
        if run.positions is not None and run.positions.shape == first.vectors.shape
    }
    return misses[min(misses)] if misses and min(misses) < 0.3 else None


def _unit_of_work(snapshots: Sequence[TrajectoryFrame], forces: Forces) -> float | None:
    """Return the unit of a force times a move, in eV, if several steps agree on it."""
    steps = [(one, forces[key]) for one in snapshots if (key := (one.moment, one.energy)) in forces]
    if len(steps) < 4 or len({array.shape for one, force in steps for array in (one.vectors, force)}) > 1:
        return None
    works = [np.vdot(f + g, old.vectors - new.vectors) / 2 for (old, f), (new, g) in itertools.pairwise(steps)]
    changes = np.diff([one.energy for one, _ in steps])
    if not (overlap := np.vdot(works, changes)) > 0.99 * np.linalg.norm(works) * np.linalg.norm(changes):
        return None
    return float(overlap / np.vdot(works, works))
