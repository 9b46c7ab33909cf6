"""Reference energies and scales of the training frames, from the cache's per-frame summaries."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from mlip.data.cache.frames import Frames
from mlip.data.references import fit_reference_energies


@dataclass(frozen=True)
class Statistics:
    elements: tuple[int, ...]
    reference_energies: np.ndarray  # [elements], eV
    pinned: tuple[int, ...]  # the elements whose reference energy is that of an isolated atom
    forces_rms: float | None  # eV/Å, per component
    energy_residual_rms: float | None  # eV per atom, after the fit
    mean_neighbors: float
    mean_atoms: float


def compute_statistics(train: Frames, isolated: Mapping[int, float]) -> Statistics:
    """`isolated` gives the energies of lone atoms by atomic number."""
    elements = train.elements
    pinned = tuple(element for element in elements if element in isolated)
    # Beside a pinned element the residuals hold its binding energy. A new model fits that, robustly, as a second step.
    reference_energies = fit_reference_energies(train, elements, pinned=isolated, robust=not pinned)
    residuals = energy_residuals(train, elements, reference_energies)[train.has("energy") & (train.weights > 0)]
    return Statistics(
        elements=elements,
        reference_energies=reference_energies,
        pinned=pinned,
        forces_rms=forces_rms(train.select(train.weights > 0)),
        energy_residual_rms=float(np.sqrt(np.mean(residuals**2))) if len(residuals) else None,
        mean_neighbors=float(2 * train.pairs.sum() / max(train.sizes.sum(), 1)),
        mean_atoms=float(train.sizes.sum() / max(len(train), 1)),
    )


def energy_residuals(frames: Frames, elements: tuple[int, ...], reference_energies: np.ndarray) -> np.ndarray:
    """[frames], eV per atom; meaningless where `has_energy` is false."""
    return (frames.column("energy") - frames.composition()[:, list(elements)] @ reference_energies) / frames.sizes


def forces_rms(frames: Frames) -> float | None:
    atoms = frames.labelled("forces").sum()
    return float(np.sqrt(frames.column("force_squares").sum() / (3 * atoms))) if atoms else None
