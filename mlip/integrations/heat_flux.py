"""Give the part of the heat flux that the forces carry, exactly at any depth (Langer et al., PRB 108, L100302).

It is the sum over atoms i and j of (r_i - r_j) (dE_i/dr_j · v_j), in eV·Å per ASE unit of time.
"""

import itertools
from dataclasses import replace

import numpy as np
import torch
from ase import Atoms

from mlip.core.errors import UserError
from mlip.core.outputs import FLUX_VIRIALS
from mlip.core.registry import ARCHITECTURES
from mlip.graph.batch import build_batch
from mlip.inference.engine import Engine, SimulationFrame, System
from mlip.inference.select import select_engine

NUDGE = 1e-4  # Å: how far the fastest atom is moved, for the rates at which the atoms' energies change


def virial_flux(engine: Engine, atoms: Atoms, frame: SimulationFrame) -> np.ndarray:
    known, velocities = engine.capabilities, atoms.get_velocities()
    if FLUX_VIRIALS in known.outputs:
        return -np.einsum("jab,jb->a", engine.compute(frame, {FLUX_VIRIALS})[FLUX_VIRIALS], velocities)
    if known.reach.needs_whole_frames or any(
        one.spec.arguments.name not in ARCHITECTURES.built_in for one in known.files
    ):
        raise UserError("the heat flux needs a model of known range: a built-in architecture, without electrostatics")
    # With all the images that the atoms' energies depend on as atoms of their own, the sum is that of a cluster.
    origins, positions = _unfolded(atoms, known.reach.depth * known.reach.cutoff)
    batch = build_batch([Atoms(atoms.numbers[origins], positions)], known.reach.cutoff)
    batch = replace(known.conditioned(batch, frame.head, [frame.state]), owned=torch.arange(len(origins)) < len(atoms))
    exact, velocities = select_engine(known.files or engine, known.device, "float64"), velocities[origins]
    time = NUDGE / (np.abs(velocities).max(initial=0) or 1)
    before, after = (
        exact.compute(
            System(replace(batch, positions=torch.from_numpy(positions + step * velocities))),
            {"energy", "energies", "forces"},
        )
        for step in (-time, time)
    )
    powers = ((before["forces"] + after["forces"]) / 2 * velocities).sum(1)
    return ((after["energies"] - before["energies"]) / (2 * time) + powers) @ (positions - positions.mean(0))


def _unfolded(atoms: Atoms, reach: float) -> tuple[np.ndarray, np.ndarray]:
    """Return which atom each is and where, for the atoms and then for all their images within `reach` of the cell."""
    cell = atoms.cell.complete()
    margins = np.where(atoms.pbc, reach * np.linalg.norm(cell.reciprocal(), axis=1), 0)
    shifts = sorted(itertools.product(*(range(-n, n + 1) for n in np.ceil(margins).astype(int))), key=any)
    fractions = atoms.get_scaled_positions() + np.array(shifts)[:, None]
    is_near = ((np.abs(fractions - 0.5) <= 0.5 + margins) | ~atoms.pbc).all(-1)
    return is_near.nonzero()[1], fractions[is_near] @ cell
