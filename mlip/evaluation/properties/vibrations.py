"""Compute the harmonic vibrations of a molecule. Wave numbers are in cm⁻¹, and imaginary ones are negative."""

from collections.abc import Sequence

import numpy as np
from ase import Atoms, units
from ase.calculators.calculator import BaseCalculator

from mlip.core.text import counted
from mlip.evaluation.properties.probe import nudged, relaxed
from mlip.evaluation.properties.samples import Sample, Value
from mlip.evaluation.properties.shapes import unwrapped

WAVE_NUMBER = units.s / (200 * np.pi * units._c)  # converts the root of eV/Å²/u to cm⁻¹
DISPLACEMENT = 0.005  # Å
FMAX = 1e-3  # eV/Å
NEAR = 0.25  # Å, the largest RMS distance of a usable frame's atoms from the minimum
FRAMES_PER_MODE = (3, 10)  # the fewest that are needed, and the most that are used
PRECISION, FINEST = 0.03, 10.0  # the standard error that a fitted wave number may have: as a share of it, or in cm⁻¹


def minimum(molecule: Atoms, calculator: BaseCalculator) -> Atoms:
    return relaxed(nudged(unwrapped(molecule)), calculator, FMAX)


def normal_modes(molecule: Atoms, calculator: BaseCalculator) -> tuple[np.ndarray, np.ndarray]:
    """Return the internal modes' curvatures in eV/Å²/u, and their mass-weighted vectors, `[modes, 3 * atoms]`."""
    rows = []
    for step in DISPLACEMENT * np.eye(3 * len(molecule)).reshape(-1, len(molecule), 3):
        ahead, behind = molecule.copy(), molecule.copy()
        ahead.positions += step
        behind.positions -= step
        rows.append((calculator.get_forces(behind) - calculator.get_forces(ahead)).ravel() / (2 * DISPLACEMENT))
    roots, internal = _mass_roots(molecule), _internal_motions(molecule)
    weighted = internal @ (np.array(rows) / np.outer(roots, roots)) @ internal.T
    curvatures, mixtures = np.linalg.eigh((weighted + weighted.T) / 2)
    return curvatures, mixtures.T @ internal


def wave_numbers(curvatures: np.ndarray) -> np.ndarray:
    return np.sign(curvatures) * np.sqrt(np.abs(curvatures)) * WAVE_NUMBER


def vibration_values(molecule: Atoms, samples: Sequence[Sample], calculator: BaseCalculator) -> list[Value]:
    """Return the wave numbers of a `molecule` at its minimum, from the lowest mode up.

    The data's force constants are the model's, corrected by a linear fit of its force errors on the frames nearest to
    the minimum. Their anharmonicity is in both the labels and the predictions, so most of it cancels.
    """
    curvatures, modes = normal_modes(molecule, calculator)
    model, data = wave_numbers(curvatures), np.full(len(modes), np.nan)
    near = _nearest(molecule, samples)[: FRAMES_PER_MODE[1] * len(modes)]
    if len(near) >= FRAMES_PER_MODE[0] * len(modes):
        roots = _mass_roots(molecule)
        amplitudes = np.array([modes @ (moved.ravel() * roots) for _, moved, _ in near])
        errors = [(sample.forces - calculator.get_forces(sample.atoms)) @ rotation for sample, _, rotation in near]
        data = _corrected(curvatures, amplitudes, np.array([modes @ (error.ravel() / roots) for error in errors]))
    source = f"the model, corrected by its force errors on {counted(len(near), 'frame')}"
    return [
        Value(f"mode {number}", "cm⁻¹", own, *((fitted, None, source) if np.isfinite(fitted) else ()))
        for number, (own, fitted) in enumerate(zip(model, data, strict=True), 1)
    ]


def _corrected(curvatures: np.ndarray, amplitudes: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Return the data's wave numbers, NaN where the fit leaves one open. The last two arguments are [frames, modes]."""
    amplitudes, errors = amplitudes - amplitudes.mean(0), errors - errors.mean(0)  # the data's minimum is elsewhere
    if np.linalg.matrix_rank(amplitudes, 1e-3) < len(curvatures):
        return np.full(len(curvatures), np.nan)
    inverse = np.linalg.inv(amplitudes.T @ amplitudes)
    slopes = inverse @ amplitudes.T @ errors
    variances = np.square(errors - amplitudes @ slopes).sum(0) / (len(errors) - len(curvatures) - 1)
    # Each coupling is fitted twice, and that along the mode with the larger amplitude is the better known.
    weights = 1 / (np.outer(inverse.diagonal(), variances) + 1e-30)
    correction = (weights * slopes + (weights * slopes).T) / (weights + weights.T)
    corrected, mixtures = np.linalg.eigh(np.diag(curvatures) - correction)
    sigmas = np.sqrt(np.einsum("im,ij,jm->m", mixtures**2, 2 / (weights + weights.T), mixtures**2))
    found = wave_numbers(corrected)
    is_known = np.abs(wave_numbers(corrected + sigmas) - found) < np.maximum(PRECISION * np.abs(found), FINEST)
    return np.where(is_known, found, np.nan)


def _nearest(molecule: Atoms, samples: Sequence[Sample]) -> list[tuple[Sample, np.ndarray, np.ndarray]]:
    """Return the frames with the same atoms in the same order, nearest first, each with displacements and rotation."""
    masses, resting = molecule.get_masses()[:, None], molecule.positions - molecule.get_center_of_mass()
    near = []
    for sample in samples:
        if sample.forces is not None and np.array_equal(sample.atoms.numbers, molecule.numbers):
            whole = unwrapped(sample.atoms)
            positions = whole.positions - whole.get_center_of_mass()
            left, _, right = np.linalg.svd(positions.T @ (masses * resting))  # Kabsch's method; mirrors count too
            moved = positions @ left @ right - resting
            if np.linalg.norm(moved) < NEAR * np.sqrt(len(molecule)):
                near.append((sample, moved, left @ right))
    return sorted(near, key=lambda entry: np.linalg.norm(entry[1]))


def _mass_roots(molecule: Atoms) -> np.ndarray:
    return np.sqrt(molecule.get_masses()).repeat(3)


def _internal_motions(molecule: Atoms) -> np.ndarray:
    """Return a mass-weighted orthonormal basis, `[modes, 3 * atoms]`, of the motions that deform the molecule."""
    arms = molecule.positions - molecule.get_center_of_mass()
    rigid = [motion.ravel() for axis in np.eye(3) for motion in (np.tile(axis, len(arms)), np.cross(axis, arms))]
    _, sizes, rows = np.linalg.svd(np.array(rigid) * _mass_roots(molecule))
    return rows[(sizes > 0.01 * sizes[0]).sum() :]
