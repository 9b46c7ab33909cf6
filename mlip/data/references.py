"""Fit one energy for each element and each state, so that the network has only the rest to learn."""

from collections.abc import Collection, Mapping

import numpy as np
from scipy import sparse

from mlip.core.conditions import HEAD_AXIS, Conditions, distinct_states
from mlip.data.frames import Frames

ROUNDS = 12  # of reweighting
LEAST_SPREAD = 3.0  # eV; elements' energies are expected to differ by at least this
LEAST_SHIFT = 0.25  # eV/atom; a network that has never seen an element can be off by this much on its compounds
MOST_IONISATION = 50.0  # eV; a new state that seems to cost more comes with another zero of energy


def fit_reference_energies(
    frames: Frames,
    elements: tuple[int, ...],
    energies: np.ndarray | None = None,
    pinned: Mapping[int, float] | None = None,
    robust: bool = False,
) -> np.ndarray:
    """Return the least-squares fit to the energy per atom, `[elements]` in eV; of equally good fits, the smallest.

    `energies` [frames] replaces the labels: the labels minus a model's predictions give the change to that model's
    reference energies. Frames with no energy label or no weight take no part. `pinned` fixes values by atomic number.
    With `robust`, strained frames, wrong ones and rare elements do not distort the result.
    """
    pinned = pinned or {}
    known = frames.has("energy") & (frames.weights > 0)
    energies = (frames.column("energy") if energies is None else np.asarray(energies, np.float64))[known]
    frames = frames.select(known)
    counts = frames.composition()[:, list(elements)]
    fitted = np.array([pinned.get(element, 0.0) for element in elements], np.float64)
    free = np.flatnonzero([element not in pinned for element in elements])
    if len(energies) and len(free):
        shares = counts[:, free].multiply(1.0 / frames.sizes[:, None]).tocsr()
        inverse = np.linalg.pinv((shares.T @ shares).toarray(), rcond=1e-11, hermitian=True)
        for _ in range(3):  # normal equations lose digits, which matters near -10⁶ eV; refinement wins them back
            fitted[free] += inverse @ (shares.T @ ((energies - counts @ fitted) / frames.sizes))
        if robust:
            residuals = (energies - counts @ fitted) / frames.sizes
            doubt = np.median(np.abs(residuals)) * np.sqrt(inverse.diagonal().clip(min=0))
            change = shares @ _correction(shares, _strain(frames), residuals, fitted[free], doubt)
            fitted[free] += inverse @ (shares.T @ (change - change.mean()))  # the mean energy stays fitted
    return fitted


def fit_reference_changes(
    frames: Frames, elements: tuple[int, ...], errors: np.ndarray, added: Collection[int]
) -> np.ndarray:
    """Return the change to a model's reference energies, `[elements]`, that fits away its `errors` on the frames.

    Frames with an `added` element cannot tell its offset from its partners', or both from the network's ignorance.
    So they move the other elements only where that explains much more, as it does for data from another DFT code.
    """
    counts = frames.composition()[:, list(elements)]
    is_familiar = frames.count_of(added) == 0
    of_familiar = fit_reference_energies(frames.select(is_familiar), elements, errors[is_familiar])
    held = {element: change for element, change in zip(elements, of_familiar, strict=True) if element not in added}
    changes = fit_reference_energies(frames, elements, errors, pinned=held)
    further = fit_reference_energies(frames, elements, errors - counts @ changes)
    explained = (counts @ further / frames.sizes)[frames.weights > 0]
    return changes + further if np.square(explained).sum() > len(explained) * LEAST_SHIFT**2 else changes


def knot_weights(frames: Frames, conditions: Conditions) -> sparse.csr_array:
    """Return the weights of each frame's charge and spin, `[frames, knots]`. Those of the heads are zero."""
    states, places = distinct_states(frames.column("charge"), frames.column("spin"))
    weights = conditions.weights(np.reshape([(0, *state) for state in states], (-1, 3)))
    return sparse.csr_array(weights * [knot.axis != HEAD_AXIS for knot in conditions.knots])[places]


def fit_state_energies(
    frames: Frames, conditions: Conditions, energies: np.ndarray, anchors: np.ndarray | None = None
) -> np.ndarray:
    """Return what each charge and spin adds to the frames' `energies` whatever their size, `[knots]` in eV.

    It takes only what the elements cannot explain. On each axis it is zero at the commonest knot, and for preference
    at one of the `anchors` [knots].
    """
    fitted, known = np.zeros(len(conditions.knots)), frames.has("energy") & (frames.weights > 0)
    if len(conditions.states) < 2 or not known.any():
        return fitted
    frames, energies = frames.select(known), energies[known]
    weights, axes = knot_weights(frames, conditions), np.array([knot.axis for knot in conditions.knots])
    uses = weights.sum(axis=0)
    rank = uses + (0 if anchors is None else len(frames) * (anchors & (uses > 0)))
    zeros = [np.where(axes == axis, rank, -1).argmax() for axis in set(axes)]
    free = np.setdiff1d(np.flatnonzero(uses), zeros)
    if not len(free):
        return fitted
    counts = frames.composition()[:, list(frames.elements)]
    residuals = (energies - counts @ fit_reference_energies(frames, frames.elements, energies)) / frames.sizes
    shares, design = (one.multiply(1.0 / frames.sizes[:, None]).tocsr() for one in (counts, weights[:, free]))
    normal, overlap = (design.T @ design).toarray(), (shares.T @ design).toarray()
    explained = overlap.T @ np.linalg.pinv((shares.T @ shares).toarray(), rcond=1e-11, hermitian=True) @ overlap
    # The ridge keeps a state at zero if all its frames, and no others, have some composition.
    fitted[free] = np.linalg.solve(normal - explained + 1e-6 * np.diag(normal.diagonal()), design.T @ residuals)
    return fitted


def fit_state_changes(
    frames: Frames, conditions: Conditions, errors: np.ndarray, is_old: np.ndarray, added: Collection[int]
) -> np.ndarray:
    """Return the change to a model's state energies, `[knots]`. `is_old` marks the knots that it has learned.

    A new state is fitted first, so that its ionisation energy does not end up in the elements' reference energies.
    """
    weights, elements, changes = knot_weights(frames, conditions), frames.elements, np.zeros(len(is_old))
    of_new = weights[:, np.flatnonzero(~is_old)].toarray()
    is_familiar, has_added = ~of_new.any(axis=1), frames.count_of(added) > 0
    of_familiar = fit_reference_energies(frames.select(is_familiar), elements, errors[is_familiar])
    rest = (errors - frames.composition()[:, list(elements)] @ of_familiar) / frames.sizes
    if (used := ~is_familiar & ~has_added & (frames.weights > 0)).any():
        found = np.linalg.lstsq(of_new[used] / frames.sizes[used, None], rest[used], rcond=None)[0]
        changes[~is_old] = found if np.abs(found).max() < MOST_IONISATION else 0
    return changes + fit_state_energies(frames, conditions, errors - weights @ changes, is_old)


def _strain(frames: Frames) -> np.ndarray:
    """Return what raises an energy whatever the elements, `[frames, 2]`: P·V per atom in eV, and RMS force in eV/Å."""
    work = -frames.column("stress")[:, :3].mean(1) * frames.column("volume") / frames.sizes
    atoms = frames.labelled("forces")
    force = np.sqrt(frames.column("force_squares") / np.maximum(atoms, 1))
    typical = np.median(force[atoms > 0]) if atoms.any() else 0
    return np.stack([np.where(frames.has("stress"), work, 0), np.where(atoms > 0, force, typical)], 1)


def _correction(
    shares: sparse.csr_array, strain: np.ndarray, residuals: np.ndarray, plain: np.ndarray, doubt: np.ndarray
) -> np.ndarray:
    """Return the change to the `plain` least-squares energies, which left `residuals` and are uncertain by `doubt`.

    Least squares books the compression of helium's frames to helium. Here the strain gets coefficients of its own,
    which are then dropped. Large residuals count by their size and not their square (Huber's loss). An element that
    the frames hardly determine stays near the others, as far as those are near each other.
    """
    design = sparse.hstack([shares, strain], format="csr")
    to_typical = np.median(plain) - plain
    spread = np.sqrt(np.mean((to_typical**2 - (3 * doubt) ** 2).clip(min=0)))  # beyond what noise explains
    expected = np.concatenate([to_typical, np.zeros(strain.shape[1])])
    prior = np.concatenate([np.full(len(plain), max(spread, LEAST_SPREAD) ** -2), np.ones(strain.shape[1])])
    solution = np.zeros(design.shape[1])
    for _ in range(ROUNDS):
        errors = np.abs(residuals - design @ solution)
        noise = max(np.median(errors), 1e-9)
        weighted = design.multiply((noise / np.maximum(errors, noise))[:, None]).T.tocsr()
        normal = (weighted @ design).toarray() + np.diag(noise**2 * prior)
        solution = np.linalg.lstsq(normal, weighted @ residuals + noise**2 * prior * expected, rcond=1e-11)[0]
    return solution[: len(plain)]
