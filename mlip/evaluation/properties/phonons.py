"""Compute harmonic phonons with phonopy, by finite displacements. Frequencies are in THz, imaginary ones negative."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from ase import Atoms, units
from ase.calculators.calculator import BaseCalculator

from mlip.evaluation.properties.crystal import Crystal
from mlip.evaluation.properties.matching import Match

THZ = units.s / (2e12 * np.pi)  # converts the root of eV/Å²/u to THz
WIDTH = 14.0  # Å, the supercell's width: in a narrower one, the interpolation can make a soft branch imaginary
DISPLACEMENT = 0.01  # Å
PATH_POINTS = 160
MOST_RATTLE, MOST_STRAIN, LEAST_RATTLE = 0.25, 0.03, 0.005  # limits on the frames that give frequencies; rattles in Å
MOST_FRAMES, FEWEST_FRAMES = 40, 5


@dataclass(frozen=True)
class Dispersion:
    distances: np.ndarray  # [points], along the path
    wave_vectors: np.ndarray  # [points, 3], in the reciprocal vectors of the primitive cell
    frequencies: np.ndarray  # [points, branches]
    labels: dict[int, str]  # the names of the special points, by their index


class Phonons:
    def __init__(self, crystal: Crystal, calculator: BaseCalculator, width: float = WIDTH) -> None:
        from phonopy import Phonopy  # slow to import
        from phonopy.structure.atoms import PhonopyAtoms

        self.crystal, self.calculator, cell = crystal, calculator, crystal.primitive
        self.supercell = crystal.supercell_matrix(width)
        fractions, masses = cell.get_scaled_positions(wrap=False), cell.get_masses()
        unit = PhonopyAtoms(symbols=list(cell.symbols), cell=cell.cell.array, scaled_positions=fractions, masses=masses)
        with warnings.catch_warnings(action="ignore"):  # phonopy's advice is on settings that are not the user's
            self._phonopy: Any = Phonopy(unit, self.supercell.T, primitive_matrix=np.eye(3))
            self._phonopy.generate_displacements(distance=DISPLACEMENT, is_plusminus=True)
            self._phonopy.forces = [
                calculator.get_forces(Atoms(moved.symbols, moved.positions, cell=moved.cell, pbc=True))
                for moved in self._phonopy.supercells_with_displacements or ()
            ]
            self._phonopy.produce_force_constants(calculate_full_force_constants=False, show_drift=False)
            self._phonopy.symmetrize_force_constants(show_drift=False)

    def frequencies(self, wave_vectors: np.ndarray) -> np.ndarray:
        """Return the frequencies, `[wave vectors, branches]`."""
        return self._phonopy.run_qpoints(wave_vectors).frequencies

    def dispersion(self) -> Dispersion:
        """Return the dispersion along ASE's standard path for the lattice, up to its first jump."""
        cell = self.crystal.primitive.cell
        standard = cell.bandpath(npoints=0)
        path = cell.bandpath(standard.path.partition(",")[0], PATH_POINTS)
        distances, places, names = path.get_linear_kpoint_axis()
        labels = {int(np.abs(distances - at).argmin()): name for at, name in zip(places, names, strict=True)}
        labels = {index: name.replace("G", "Γ") for index, name in labels.items()}
        return Dispersion(distances, path.kpts, self.frequencies(path.kpts), labels)

    def exact_wave_vectors(self) -> np.ndarray:
        """Return the wave vectors that fit the supercell and need no interpolation. The path may miss a soft one."""
        from phonopy.harmonic.dynmat_to_fc import get_commensurate_points

        return get_commensurate_points(self.supercell.T)

    def of_data(self, wave_vectors: np.ndarray, matches: Sequence[Match]) -> tuple[np.ndarray, int]:
        """Return the data's frequencies, `[wave vectors, branches]` and NaN where unknown, and the frames' count.

        Each mode's squared frequency is the model's, corrected by the slope of its force errors against the mode's
        amplitude. The frames' anharmonicity is in both the labels and the predictions, so most of it cancels.
        """
        near = [match for match in matches if match.sample.forces is not None and not match.vacancies]
        near = [match for match in near if LEAST_RATTLE < match.rattle < MOST_RATTLE]
        near = [match for match in near if np.linalg.norm(match.strain, 2) < MOST_STRAIN]
        near = sorted(near, key=lambda match: match.rattle)[:MOST_FRAMES]
        errors = [(one.sample.forces - self.calculator.get_forces(one.sample.atoms)) @ one.rotation for one in near]
        found = [self._corrected(wave_vector, near, errors) for wave_vector in wave_vectors]
        return np.array(found), len(near)

    def _corrected(self, wave_vector: np.ndarray, matches: Sequence[Match], errors: Sequence[np.ndarray]) -> np.ndarray:
        primitive = self.crystal.primitive
        modes = self._phonopy.run_qpoints([wave_vector], with_eigenvectors=True)
        frequencies, patterns = modes.frequencies[0], modes.eigenvectors[0].reshape(len(primitive), 3, -1)
        cartesian = wave_vector @ primitive.cell.reciprocal()
        work, weight, frames = np.zeros(len(frequencies)), np.zeros(len(frequencies)), 0
        for match, error in zip(matches, errors, strict=True):
            if not np.allclose(periods := match.cell @ cartesian, np.rint(periods), atol=1e-3):
                continue  # the wave does not fit this frame's cell
            waves = (patterns[match.basis] * np.exp(2j * np.pi * match.sites @ cartesian)[:, None, None]).conj()
            roots = np.sqrt(primitive.get_masses())[match.basis, None]
            amplitudes = np.einsum("aim,ai->m", waves, match.displacements * roots)
            work -= (np.einsum("aim,ai->m", waves, error / roots) * amplitudes.conj()).real
            weight += np.abs(amplitudes) ** 2
            frames += 1
        is_degenerate = np.abs(frequencies[:, None] - frequencies) < 1e-3
        work, weight = is_degenerate @ work, is_degenerate @ weight
        is_excited = (weight > LEAST_RATTLE**2) & (frames >= FEWEST_FRAMES)
        if np.allclose(wave_vector, np.rint(wave_vector)):
            is_excited[np.abs(frequencies).argsort()[:3]] = False  # translations
        squares = frequencies * np.abs(frequencies) + THZ**2 * work / np.where(is_excited, weight, np.nan)
        return np.sign(squares) * np.sqrt(np.abs(squares))
