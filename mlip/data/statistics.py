"""Reference energies and scales of the training frames, from the cache's per-frame summaries."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from mlip.data.cache.frames import Frames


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
    reference_energies = fit_reference_energies(train, elements, pinned=isolated)
    residuals = energy_residuals(train, elements, reference_energies)[train.has("energy") & (train.weights > 0)]
    return Statistics(
        elements=elements,
        reference_energies=reference_energies,
        pinned=tuple(element for element in elements if element in isolated),
        forces_rms=forces_rms(train.select(train.weights > 0)),
        energy_residual_rms=float(np.sqrt(np.mean(residuals**2))) if len(residuals) else None,
        mean_neighbors=float(2 * train.pairs.sum() / max(train.sizes.sum(), 1)),
        mean_atoms=float(train.sizes.sum() / max(len(train), 1)),
    )


def fit_reference_energies(
    frames: Frames,
    elements: tuple[int, ...],
    energies: np.ndarray | None = None,
    pinned: Mapping[int, float] | None = None,
) -> np.ndarray:
    """Least squares on the energy per atom: float64 [elements], eV. Where the data leave a choice, the smallest values.

    `energies` [frames] replaces the labels: the labels minus a model's predictions give the change to that model's
    reference energies. Frames with no energy label or no weight take no part. `pinned` fixes values by atomic number.
    """
    pinned = pinned or {}
    known = frames.has("energy") & (frames.weights > 0)
    energies = (frames.column("energy") if energies is None else np.asarray(energies, np.float64))[known]
    counts = frames.select(known).composition()[:, list(elements)]
    fitted = np.array([pinned.get(element, 0.0) for element in elements], np.float64)
    free = np.flatnonzero([element not in pinned for element in elements])
    if len(energies) and len(free):
        sizes = frames.sizes[known]
        shares = counts[:, free].multiply(1.0 / sizes[:, None]).tocsr()
        inverse = np.linalg.pinv((shares.T @ shares).toarray(), rcond=1e-11, hermitian=True)
        for _ in range(3):  # normal equations lose digits, which matters near -10⁶ eV; refinement wins them back
            fitted[free] += inverse @ (shares.T @ ((energies - counts @ fitted) / sizes))
    return fitted


def energy_residuals(frames: Frames, elements: tuple[int, ...], reference_energies: np.ndarray) -> np.ndarray:
    """[frames], eV per atom; meaningless where `has_energy` is false."""
    return (frames.column("energy") - frames.composition()[:, list(elements)] @ reference_energies) / frames.sizes


def forces_rms(frames: Frames) -> float | None:
    atoms = frames.sizes[frames.has("forces")].sum()
    return float(np.sqrt(frames.column("force_squares").sum() / (3 * atoms))) if atoms else None
