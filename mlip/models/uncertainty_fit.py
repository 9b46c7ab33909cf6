"""Fit an `Uncertainty`: where the training atoms lie, and how the errors grow away from them.

Each fit leans on a prior, which decides where the frames are few and counts for nothing where they are many.
"""

from dataclasses import dataclass, replace

import numpy as np

from mlip.models.spec import ModelSpec
from mlip.models.uncertainty import MOST_EXAMPLES, Uncertainty

# A covariance gets this share of its mean variance on its diagonal, and more where the atoms are few.
LEAST_RIDGE, RIDGE_OF_FEW = 1e-4, 0.1
BORROWED_ATOMS = 0.3  # for each feature: so many atoms' worth of all elements' covariance is added to each one's own
EXAMPLES_IN_ALL = 8192  # which bounds the file of a model of many elements
CENTER_WEIGHT = 0.1
DISTANCE_FLOOR = 0.01  # of its square
FORCE_FLOOR = 0.3  # of the mean force
USUAL_POWERS, LEAST_POWERS, MOST_POWERS = (1.0, 0.3), (0.5, 0.0), (2.0, 1.0)  # of the distance, and of the force
POWERS_PRIOR, SCALES_PRIOR = 10.0, 3.0  # in atoms' worth of evidence
USUAL_LENGTH = 0.01  # Å. It stands in where there are only energies, or only forces, to compare with
TINY = 1e-9  # eV or eV/Å: an exact fit still gets an uncertainty above zero


@dataclass(frozen=True)
class Errors:
    """Holds what a model did on some labelled frames. An error is NaN where there is no label."""

    features: np.ndarray  # [atoms, features]
    forces: np.ndarray  # [atoms, 3], predicted
    species: np.ndarray  # [atoms]
    force: np.ndarray  # [atoms], the length of the error
    energy: np.ndarray  # [frames], the size of the error
    heads: np.ndarray  # [frames]
    sizes: np.ndarray  # [frames]

    @property
    def frame_of_atom(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    def at_least(self, mean_force: float) -> "Errors":
        """Return these errors, all raised by one factor if the mean force error would be below `mean_force`."""
        known = self.force[np.isfinite(self.force)] + TINY
        factor = max(1.0, mean_force / known.mean()) if len(known) else 1.0
        return replace(self, force=factor * (self.force + TINY), energy=factor * self.energy)


def fit_uncertainty(spec: ModelSpec, features: np.ndarray, species: np.ndarray, errors: Errors) -> Uncertainty | None:
    """Fit it to the `features` and `species` of training atoms. Return None if the model's results are not finite."""
    is_finite = np.isfinite(features).all(1)
    force_sizes = np.linalg.norm(errors.forces.astype(float), axis=1)
    if not (is_finite.any() and np.isfinite(force_sizes).any()):
        return None
    elements, heads = len(spec.elements), spec.conditions.head_count
    features, species = features[is_finite].astype(float), species[is_finite]
    centers, whitening = _ellipsoids(features, species, elements)
    shape = centers, whitening, _examples(features, species, centers) @ whitening, np.array([CENTER_WEIGHT])
    floors = np.array([DISTANCE_FLOOR, max(FORCE_FLOOR * force_sizes[np.isfinite(force_sizes)].mean(), 0.01)])
    guess = np.array(USUAL_POWERS), np.ones((heads, elements)), np.full(heads, USUAL_LENGTH)
    uncertainty = _fit_energies(_fit_forces(Uncertainty(*shape, floors, *guess), errors), errors)
    return uncertainty if all(tensor.isfinite().all() for tensor in uncertainty.tensors().values()) else None


def _ellipsoids(features: np.ndarray, species: np.ndarray, elements: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each element's center and whitening. One with no atoms lies at the mean of all, far from its own."""
    size, of_elements = features.shape[1], [features[species == one] for one in range(elements)]
    centers = np.array([(own if len(own) else features).mean(0) for own in of_elements])
    scatters = np.array([(own - center).T @ (own - center) for own, center in zip(of_elements, centers, strict=True)])
    counts, borrowed = np.bincount(species, minlength=elements)[:, None, None], BORROWED_ATOMS * size
    covariances = (scatters + borrowed * scatters.sum(0) / len(features)) / (counts + borrowed)
    # The last term is for atoms that are all alike, as in a perfect crystal: rounding must not look like distance.
    variances = np.trace(covariances, axis1=1, axis2=2)[:, None, None] / size
    ridges = (
        (LEAST_RIDGE + RIDGE_OF_FEW * (size / len(features)) ** 2) * variances + 1e-8 * (features**2).mean() + TINY**2
    )
    factors = np.linalg.cholesky(size * (covariances + ridges * np.eye(size)))
    return centers, np.linalg.inv(factors).swapaxes(1, 2)


def _examples(features: np.ndarray, species: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """Return atoms drawn at random, less their center, [elements, examples, features]. The center fills any gaps."""
    count = min(MOST_EXAMPLES, EXAMPLES_IN_ALL // len(centers), np.bincount(species).max())
    examples = np.zeros((len(centers), count, features.shape[1]))
    order = np.random.default_rng(0).permutation(len(species))
    for one, center in enumerate(centers):
        drawn = order[species[order] == one][:count]
        examples[one, : len(drawn)] = features[drawn] - center
    return examples


def _fit_forces(guess: Uncertainty, errors: Errors) -> Uncertainty:
    """Fit the powers, and the scales as a factor for each head times one for each element."""
    logs = np.log(guess.signs(errors.features, errors.forces, errors.species))
    if not (usable := np.isfinite(errors.force + logs.sum(1))).any():
        return guess
    (heads, elements), targets = guess.scales.shape, errors.force[usable] + TINY
    logs, of_heads = logs[usable], np.eye(heads)[errors.heads[errors.frame_of_atom[usable]]]
    groups = np.hstack([np.ones((len(logs), 1)), of_heads, np.eye(elements)[errors.species[usable]]])
    priors = [0.0, *[SCALES_PRIOR] * (heads + elements)]
    changes = _regression(np.hstack([logs, groups]), targets, logs @ guess.powers, [POWERS_PRIOR] * 2 + priors)[:2]
    # Within limits, since a few frames can show any slope, and it will be followed far beyond them.
    powers = np.clip(guess.powers + changes, LEAST_POWERS, MOST_POWERS)
    shared, by_head, by_element = np.split(_regression(groups, targets, logs @ powers, priors), [1, 1 + heads])
    return replace(guess, powers=powers, scales=np.exp(shared + by_head[:, None] + by_element))


def _regression(design: np.ndarray, targets: np.ndarray, offsets: np.ndarray, priors: list[float]) -> np.ndarray:
    """Return the weights w for which `targets ≈ exp(offsets + design @ w)`, each drawn toward zero by its prior.

    Poisson's loss makes the mean right, as a fit to the logarithms would not, and heeds the large errors most. The one
    column that has no prior must be of ones.
    """
    stiffness, unit = np.diag(priors), targets.mean()
    weights = np.where(priors, 0, np.log(unit / np.exp(offsets).mean()))
    for _ in range(100):  # Newton's method, in steps that cannot overshoot by much
        expected = np.exp(offsets + design @ weights) / unit
        gradient = design.T @ (expected - targets / unit) + stiffness @ weights
        step = np.linalg.solve((design.T * expected) @ design + stiffness, gradient)
        weights = weights - step / max(1, largest := np.abs(design @ step).max())
        if largest < 1e-10:
            break
    return weights


def _fit_energies(guess: Uncertainty, errors: Errors) -> Uncertainty:
    """Fit the lengths, or the scales where there are no forces to compare."""
    frame_of_atom = errors.frame_of_atom
    of_atoms = guess.of_atoms(errors.features, errors.forces, errors.species, errors.heads[frame_of_atom])
    expected = guess.of_frames(of_atoms, frame_of_atom, errors.heads)
    if not (usable := np.isfinite(errors.energy + expected)).any():
        return guess
    # By atom, or one large frame would decide. Each head also gets one mean frame, so that none is left with nothing.
    found, expected = (
        np.bincount(errors.heads[usable], values, len(guess.lengths)) + values.mean()
        for values in ((one / errors.sizes)[usable] for one in (errors.energy + TINY, expected))
    )
    if np.isfinite(errors.force).any():
        return replace(guess, lengths=guess.lengths * found / expected)
    return replace(guess, scales=guess.scales * (found / expected)[:, None])
