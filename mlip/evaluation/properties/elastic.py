"""Compute elastic constants: a potential's from small strains, and the data's from its strained frames."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from ase import units
from ase.calculators.calculator import BaseCalculator
from ase.stress import full_3x3_to_voigt_6_stress, voigt_6_to_full_3x3_stress
from numpy.linalg import norm

from mlip.core.text import counted
from mlip.evaluation.properties.crystal import FMAX, Crystal
from mlip.evaluation.properties.matching import Match
from mlip.evaluation.properties.probe import relaxed
from mlip.evaluation.properties.samples import Value

STRAIN = 0.005
ENGINEERING = np.array([1, 1, 1, 2, 2, 2])  # a shear counts twice in a Voigt strain
COLD = 0.05  # Å: a smaller rattle causes no pressure to speak of
# These pairs limit the rattle, in Å, and the strain of the fitted frames. A constant takes the first that gives it.
CHOICES = ((COLD, 0.025), (COLD, 0.05), (0.15, 0.05), (0.3, 0.05))
LEAST_STRAIN = 0.002  # the frames give a constant only if so much strain probes it
PRECISION, FINEST = 0.05, 2.0  # the standard error that a fitted constant may have: as a share of it, or in GPa


def elastic_tensor(crystal: Crystal, calculator: BaseCalculator) -> np.ndarray:
    """Return the elastic tensor, `[6, 6]` in GPa and Voigt order. The atoms relax in each strained cell."""
    columns = []
    for direction in np.eye(6):
        stresses = []
        for strain in (STRAIN, -STRAIN):
            atoms = crystal.primitive.copy()
            deformation = np.eye(3) + voigt_6_to_full_3x3_stress(strain * direction / ENGINEERING)
            atoms.set_cell(atoms.cell @ deformation, scale_atoms=True)
            stresses.append(relaxed(atoms, calculator, FMAX).get_stress())
        columns.append((stresses[0] - stresses[1]) / (2 * STRAIN * units.GPa))
    basis = _allowed_tensors(crystal)
    return np.einsum("nij,nkl,kl->ij", basis, basis, np.array(columns))


def elastic_values(
    crystal: Crystal, tensor: np.ndarray, matches: Sequence[Match], calculator: BaseCalculator
) -> list[Value]:
    """Return the independent constants of `tensor`, beside those that the stresses of the frames give."""
    basis, entries = _allowed_tensors(crystal), _independent_entries(crystal)
    whole = [match for match in matches if match.sample.stress is not None and not match.vacancies]
    # The model's cell is a little off the data's, and strains on one side alone give the constants under pressure.
    resting = next((match.strain for match in whole if match.is_at_rest), np.zeros((3, 3)))
    values = {entry: Value(f"C{entry[0] + 1}{entry[1] + 1}", "GPa", tensor[entry]) for entry in entries}
    for rattle, strain in CHOICES:
        near = [match for match in whole if match.rattle < rattle and norm(match.strain - resting, 2) < strain]
        found, standard_errors = _fit(crystal, basis, near, [match.sample.stress for match in near])
        is_precise = standard_errors < np.maximum(PRECISION * np.abs(found), FINEST)
        if new := [entry for entry in entries if is_precise[entry] and values[entry].data is None]:
            as_data, _ = _fit(crystal, basis, near, [calculator.get_stress(match.sample.atoms) for match in near])
            source = f"stresses of {counted(len(near), 'frame')}, with the atoms as they are"
            for entry in new:
                values[entry] = replace(values[entry], data=found[entry], model_as_data=as_data[entry], source=source)
    return list(values.values())


def is_stable(crystal: Crystal, constants: Sequence[float]) -> bool:
    """Return whether every strain costs energy (Born's criterion). `constants` are ordered as in `elastic_values`."""
    basis = _allowed_tensors(crystal)
    weights = np.linalg.solve([basis[:, row, column] for row, column in _independent_entries(crystal)], constants)
    return bool(np.linalg.eigvalsh(np.einsum("n,nij->ij", weights, basis))[0] > 0)


def _fit(
    crystal: Crystal, basis: np.ndarray, matches: Sequence[Match], stresses: Sequence
) -> tuple[np.ndarray, np.ndarray]:
    """Fit the constants, `[6, 6]` in GPa. Return them and their standard errors, infinite for an unprobed one."""
    if not matches:
        return np.zeros((6, 6)), np.full((6, 6), np.inf)
    strains = np.array([full_3x3_to_voigt_6_stress(match.strain) * ENGINEERING for match in matches])
    rotated = [_voigt_rotation(match.rotation.T) @ stress for match, stress in zip(matches, stresses, strict=True)]
    # The strains are counted from the model's cell, in which the data has a stress. That is fitted too.
    resting = np.mean([_voigt_rotation(rotation) for rotation in crystal.rotations], axis=0)
    by_strain = np.einsum("nij,fj->fin", basis, strains).reshape(-1, len(basis))
    # Fit the thermal pressure too, which goes with the square of the rattle and would pass for that of a strain.
    heat = np.array([match.rattle**2 if match.rattle > COLD else 0.0 for match in matches])
    design = np.hstack([by_strain, np.tile(resting, (len(strains), 1)), np.kron(heat[:, None], resting)])
    target = np.concatenate(rotated) / units.GPa
    inverse, own = np.linalg.inv(design.T @ design + 1e-10 * np.eye(design.shape[1])), slice(len(basis))
    solver = inverse @ design.T
    # Each component has a noise of its own, so that faulty shear stresses do not cost the other constants.
    freedom = max(len(target) - np.linalg.matrix_rank(design), 1) / 6
    noise = norm((design @ (solver @ target) - target).reshape(-1, 6), axis=0) / np.sqrt(freedom)
    gains = np.einsum("nij,nr->ijr", basis, solver[own])  # how much each stress counts in each constant
    is_probed = np.abs(np.einsum("nij,nm,mij->ij", basis, inverse[own, own], basis)) < LEAST_STRAIN**-2
    return gains @ target, np.where(is_probed, norm(gains * np.tile(noise, len(matches)), axis=-1), np.inf)


def _voigt_rotation(rotation: np.ndarray) -> np.ndarray:
    """Return the matrix, `[6, 6]`, that applies a rotation to a stress in Voigt order."""
    return full_3x3_to_voigt_6_stress(rotation @ voigt_6_to_full_3x3_stress(np.eye(6)) @ rotation.T).T


def _allowed_tensors(crystal: Crystal) -> np.ndarray:
    """Return an orthonormal basis, `[constants, 6, 6]`, of the elastic tensors that have the crystal's symmetry."""
    rotations = np.array([_voigt_rotation(rotation) for rotation in crystal.rotations])
    averaged = np.einsum("rik,rjl->klij", rotations, rotations) / len(rotations)
    _, sizes, rows = np.linalg.svd((averaged + averaged.swapaxes(2, 3)).reshape(36, 36))
    return rows[sizes > 1e-6].reshape(-1, 6, 6)


def _independent_entries(crystal: Crystal) -> list[tuple[int, int]]:
    """Return the row and column, from 0, of each independent constant. By custom, the first of related ones counts."""
    basis, entries = _allowed_tensors(crystal), list[tuple[int, int]]()
    for entry in itertools.combinations_with_replacement(range(6), 2):
        if np.linalg.matrix_rank([basis[:, row, column] for row, column in [*entries, entry]], 1e-6) > len(entries):
            entries.append(entry)
    return entries
