"""Choose structures that are uncertain and unlike each other, from a stream of any length.

The choice is greedy, as in farthest-point sampling. A structure is worth the uncertainty of its most uncertain atoms,
and an atom counts for less the closer its descriptor is to that of an atom which has been chosen already. A loop
also weighs what a label costs, and spreads its labels over the kinds of frame.
"""

import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from ase import Atoms
from scipy.spatial.distance import cdist

from mlip.core.outputs import FORCES_UNCERTAINTY
from mlip.integrations.model import Model
from mlip.integrations.structure import NotFinite
from mlip.models.uncertainty import features_of
from mlip.workflows.teaching.structures import KIND, ORIGIN, UNCERTAINTY

log = logging.getLogger(__name__)

ATOMS_JUDGED = 8  # of a structure, so that a rare event in a large cell is not averaged away
LABEL_OVERHEAD = 8  # a label costs as much as so many atoms, beside its own
SHORTLIST = 200  # structures, at least, that are carried through the stream
STRUCTURES_AT_ONCE = 50
# Stiff bonds turn a tiny move into a new descriptor, so a structure in which nothing has moved further than this from
# a chosen one keeps only a share of its worth.
NEAR_COPY, COPY_SHARE = 0.15, 1e-3  # Å


@dataclass(frozen=True)
class Candidate:
    """A candidate is a structure, with its most uncertain atoms."""

    atoms: Atoms
    elements: np.ndarray  # [judged]
    uncertainties: np.ndarray  # [judged], eV/Å
    features: np.ndarray  # [judged, features]


def select(model: Model, structures: Iterable[Atoms], count: int, is_thrifty: bool = False) -> list[Atoms]:
    """Return the `count` structures most worth labelling, the best first. Each gets its uncertainty in `info`."""
    kept, shortlist = max(count, SHORTLIST), list[Candidate]()
    for candidate in _candidates(model, iter(structures)):
        shortlist.append(candidate)
        # Thinned by the same rule as the final choice: by uncertainty alone, near-copies would fill it.
        if len(shortlist) == 2 * kept:
            shortlist = choose(shortlist, kept, is_thrifty)
    return [candidate.atoms for candidate in choose(shortlist, count, is_thrifty)]


def choose(candidates: Sequence[Candidate], count: int, is_thrifty: bool = False) -> list[Candidate]:
    if not candidates:
        return []
    sizes = np.array([len(candidate.elements) for candidate in candidates])
    owners = np.repeat(np.arange(len(candidates)), sizes)
    elements = np.concatenate([candidate.elements for candidate in candidates])
    uncertainties = np.concatenate([candidate.uncertainties for candidate in candidates])
    features = _standardized(np.concatenate([candidate.features for candidate in candidates]), elements)
    # The squared distance within which another atom stands in for this one. It grows with the distance from the
    # typical atom, because far out a tiny move changes a descriptor by much.
    reaches = features.shape[1] + np.square(features).sum(axis=1)
    novelties, chosen = np.ones(len(elements)), list[int]()
    shares, first_atoms = np.ones(len(candidates)), np.array([one.atoms.positions[0] for one in candidates])
    kinds = np.unique([one.atoms.info.get(KIND, "") for one in candidates], return_inverse=True)[1]
    costs = np.array([len(one.atoms) + LABEL_OVERHEAD for one in candidates])
    for _ in range(min(count, len(candidates))):
        worth = shares * np.bincount(owners, np.square(uncertainties * novelties)) / sizes
        if is_thrifty:  # so each kind gets labels in proportion to its uncertainty, and not all go to the worst
            worth /= costs * np.square(1 + np.bincount(kinds[chosen], minlength=kinds.max() + 1))[kinds]
        worth[chosen] = -1
        chosen.append(int(worth.argmax()))
        new = owners == chosen[-1]
        squares = np.where(elements[:, None] == elements[new], cdist(features, features[new], "sqeuclidean"), np.inf)
        novelties = np.minimum(novelties, squares.min(axis=1) / reaches)
        for index in np.flatnonzero(np.linalg.norm(first_atoms - first_atoms[chosen[-1]], axis=1) < NEAR_COPY).tolist():
            if is_near_copy(candidates[index].atoms, candidates[chosen[-1]].atoms):
                shares[index] = COPY_SHARE
    return [candidates[index] for index in chosen]


def is_near_copy(one: Atoms, other: Atoms) -> bool:
    if any(one.info.get(key) != other.info.get(key) for key in ("head", "charge", "spin")):
        return False
    if not np.array_equal(one.numbers, other.numbers):
        return False
    moves = np.concatenate([one.positions - other.positions, one.cell.array - other.cell.array])
    return bool(np.linalg.norm(moves, axis=1).max() < NEAR_COPY)


def _standardized(features: np.ndarray, elements: np.ndarray) -> np.ndarray:
    """Centre and scale the features by each element's median and median deviation, which outliers do not move."""
    standardized = np.empty(features.shape)
    for element in np.unique(elements):
        offsets = features[elements == element] - np.median(features[elements == element], axis=0)
        spreads = np.median(np.abs(offsets), axis=0)
        least = 0.1 * np.abs(offsets).mean() + 1e-9  # a feature that hardly varies must not magnify rounding
        standardized[elements == element] = offsets / np.maximum(spreads, least)
    return standardized


def _candidates(model: Model, structures: Iterator[Atoms]) -> Iterator[Candidate]:
    while some := list(itertools.islice(structures, STRUCTURES_AT_ONCE)):
        # One call of the model takes structures of one head.
        for head, run in itertools.groupby(some, lambda atoms: atoms.info["head"] if len(model.heads) > 1 else None):
            yield from _of_run(model, list(run), head)


def _of_run(model: Model, run: list[Atoms], head: str | None) -> Iterator[Candidate]:
    try:
        predictions, descriptors = model.predict(run, head=head, uncertainty=True), model.descriptors(run, head=head)
    except NotFinite:
        if len(run) == 1:
            log.warning("%s is passed over, since the model's results for it are not finite", run[0].info.get(ORIGIN))
        for atoms in run if len(run) > 1 else ():
            yield from _of_run(model, [atoms], head)
        return
    for atoms, results, of_atoms in zip(run, predictions, descriptors, strict=True):
        uncertainties = results[FORCES_UNCERTAINTY]
        atoms.info[UNCERTAINTY] = float(f"{uncertainties.mean():.4g}")
        worst = np.argsort(-uncertainties, kind="stable")[:ATOMS_JUDGED]
        yield Candidate(atoms, atoms.numbers[worst], uncertainties[worst], features_of(of_atoms)[worst])
