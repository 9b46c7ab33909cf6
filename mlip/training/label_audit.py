"""A trained model audits its data: would a group's labels fit it far better in another order, sign or unit?

A model cannot learn such a mistake. It ties stress, forces and energy to each other, and turns with the structure.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mlip.data.batch import Batch
from mlip.data.cache.frames import Frames
from mlip.data.dataset import Dataset
from mlip.data.plausibility.sample import group_means, spread_over, substances
from mlip.data.sampling.hashing import scramble
from mlip.evaluation.scores import map_pieces
from mlip.interfaces.committee import Committee
from mlip.parallel.world import World
from mlip.quantities import DIPOLE, ENERGY, FORCES, STRESS, Quantity
from mlip.text import first_few
from mlip.training.misreadings import MISREADINGS, Misreading

# Frames are grouped by these columns, each time into at most so many groups. What is left goes on to the next line.
GROUPINGS = ((("source", "type_hash"), 24), (("type_hash",), 8), (("source",), 8), ((), 8))
LEAST_FRAMES, MOST_FRAMES, MOST_ATOMS = 6, 24, 1_500  # of a group's sample
FITS = 0.7  # a misfit below this is a fit; unrelated values have 1.4
FAR_BETTER = 2.0  # the misfit as read, over that as corrected
CERTAINTY = 2.4  # standard deviations by which the frames that gain outnumber those that lose
ABOVE_NOISE = 2.0  # the predictions, over the model's error where it fits
LEAST_WITNESSES = 1 / 3  # the share of the other groups that it must fit
SHOWN = 6  # groups that a warning names


@dataclass(frozen=True)
class _Group:
    name: str
    head: int
    rows: np.ndarray  # of the cache: the sample


@dataclass(frozen=True)
class _Comparison:
    """One label of one group. A row is an atom or a frame."""

    label: Quantity
    group: _Group
    frames: Frames  # that of each row
    given: np.ndarray  # [rows, components]
    predicted: np.ndarray

    @functools.cached_property
    def _kinds(self) -> np.ndarray:
        return substances(self.frames) if self.label is ENERGY else np.zeros(len(self.given))

    def varying(self, values: np.ndarray) -> np.ndarray:
        """Less their means. A model's constant error is the same in all frames, and would pass for their agreement."""
        values = values - np.stack([group_means(column, self._kinds) for column in values.T], 1)
        if self.label is STRESS:  # forces teach a model the shear early, but hardly the pressure
            values[:, :3] -= values[:, :3].mean(axis=1, keepdims=True)
        return values

    def misfit(self, values: np.ndarray, components: np.ndarray | slice = slice(None)) -> float:
        """The error over the size of both sides, so that it is large if either is much the smaller."""
        given, predicted = self.varying(values)[:, components], self.varying(self.predicted)[:, components]
        size = np.sqrt(_rms(given) * _rms(predicted))
        return _rms(given - predicted) / size if size > 1e-9 else np.inf

    def scatter(self, values: np.ndarray) -> float:
        return _rms(self.varying(values - self.predicted))

    @functools.cached_property
    def fits(self) -> bool:
        return self.misfit(self.given) < FITS


@dataclass(frozen=True)
class _Suspicion:
    comparison: _Comparison
    corrected: np.ndarray


def audit_by_model(committee: Committee, dataset: Dataset, world: World, max_atoms: int) -> list[str]:
    """Warnings. All ranks call this, and get the same whatever their number."""
    used = dataset.frames.select(np.sort(np.concatenate([part.rows for part in dataset.named().values()])))
    groups = list(_groups(used.select(used.weights > 0)))
    comparisons = list(_comparisons(committee, dataset.frames, groups, world, max_atoms))
    found: dict[tuple[Quantity, Misreading], list[_Suspicion]] = defaultdict(list)
    for one in comparisons:
        if suspected := _best_misreading(one, comparisons):
            found[one.label, suspected[0]].append(_Suspicion(one, suspected[1]))
    return [_warning(label, misreading, suspicions) for (label, misreading), suspicions in found.items()]


def _groups(frames: Frames) -> Iterator[_Group]:
    """The largest. No group has frames of two heads."""
    for columns, most in GROUPINGS:
        identities = frames.column("head").astype(np.uint64)
        for column in columns:
            identities = scramble(identities + np.uint64(1)) ^ frames.column(column).astype(np.uint64)
        distinct, firsts, counts = np.unique(identities, return_index=True, return_counts=True)
        largest = np.lexsort((firsts, -counts))[: min(most, np.count_nonzero(counts >= LEAST_FRAMES))]
        for identity in distinct[largest]:
            members = frames.select(identities == identity)
            count = np.clip(MOST_ATOMS // members.sizes.mean(), LEAST_FRAMES + 2, MOST_FRAMES)
            yield _Group(_name(members), int(members.column("head")[0]), spread_over(members.rows, int(count)))
        frames = frames.select(~np.isin(identities, distinct[largest]))


def _name(members: Frames) -> str:
    files = first_few([members.store.names[source] for source in np.unique(members.column("source"))], 2)
    types, details = members.column("type_hash"), []
    if types[0] and (types == types[0]).all():
        details.append(f"config_type={members.config_type(0)}")
    if len(members.heads) > 1:
        details.append(f"head {members.head_names()[0]}")
    return f"{files} ({first_few(details, 2)})" if details else files


def _comparisons(
    committee: Committee, whole: Frames, groups: list[_Group], world: World, max_atoms: int
) -> Iterator[_Comparison]:
    sample = whole.select([row for group in groups for row in group.rows])
    mine = list(map_pieces(functools.partial(_predict, committee), sample, world, max_atoms, committee.extras))
    pieces = [piece for of_rank in world.gather(mine) for piece in of_rank]
    for label in MISREADINGS:
        if not (parts := [piece[label.name] for piece in pieces if label.name in piece]):
            continue
        indices, given, predicted = map(np.concatenate, zip(*parts, strict=True))
        in_order = np.argsort(indices, kind="stable")
        for group in groups:
            own = in_order[np.isin(sample.rows[indices[in_order]], group.rows)]
            if len(np.unique(indices[own])) >= LEAST_FRAMES and np.isfinite(predicted[own]).all():
                yield _Comparison(label, group, sample.select(indices[own]), given[own], predicted[own])


def _predict(committee: Committee, indices: list[int], batch: Batch) -> dict[str, tuple[np.ndarray, ...]]:
    """By label, for the rows that have it: the frame's index, the label and the prediction."""
    prediction = {name: values.cpu().double() for name, values in committee(batch).items()}
    batch, compared = batch.to("cpu"), {}
    for label in (label for label in MISREADINGS if label.name in prediction and label.name in batch.values):
        frame = np.repeat(indices, batch.sizes.numpy()) if label.per_atom else np.array(indices)
        rows = [batch.rows(label, values[label.name]).numpy() for values in (batch.values, prediction)]
        compared[label.name] = tuple(one[batch.labelled(label).numpy()] for one in (frame, *rows))
    return compared


def _best_misreading(one: _Comparison, everything: list[_Comparison]) -> tuple[Misreading, np.ndarray] | None:
    """With the labels that it gives."""
    volumes, is_trusted = one.frames.column("volume"), _is_model_trusted(one, everything)
    # No model fits the forces on hundreds of atoms in another order by chance.
    possible = [way for way in MISREADINGS[one.label] if is_trusted or (one.label is FORCES and way.order)]
    candidates = [(misreading, misreading.corrected(one.given, volumes)) for misreading in possible]
    best = min(candidates, key=lambda candidate: one.misfit(candidate[1]), default=None)
    return best if best and _fits_far_better(one, *best) else None


def _is_model_trusted(one: _Comparison, everything: list[_Comparison]) -> bool:
    """Whether it has shown that it knows the size and sign of this label. A barely trained model knows neither."""
    forces_fit = any(other.label is FORCES and other.group is one.group and other.fits for other in everything)
    if one.label is STRESS and forces_fit:  # both come from the same forces between atoms
        return True
    if one.label is ENERGY and not forces_fit:  # a few energies may follow a model's errors by chance
        return False
    # Near equilibrium the predictions may be all error, and any number of times the labels.
    noise = min((other.scatter(other.given) for other in _witnesses(one, everything)), default=np.inf)
    return _rms(one.varying(one.predicted)) > ABOVE_NOISE * noise


def _witnesses(one: _Comparison, everything: list[_Comparison]) -> list[_Comparison]:
    """The other groups in which the model fits this label as it was read; none if they are so few as to be luck."""
    others = [other for other in everything if other.label is one.label and other is not one]
    others = [other for other in others if other.group.head == one.group.head]
    if one.label is DIPOLE:  # that of an unknown molecule can be off by any factor
        others = [other for other in others if np.isin(substances(one.frames), substances(other.frames)).all()]
    fitting = [other for other in others if other.fits]
    return fitting if len(fitting) >= LEAST_WITNESSES * len(others) else []


def _fits_far_better(one: _Comparison, misreading: Misreading, corrected: np.ndarray) -> bool:
    touched = misreading.touched(one.given.shape[1])
    before, after = one.misfit(one.given, touched), one.misfit(corrected, touched)
    frame = np.unique(one.frames.rows, return_inverse=True)[1]
    errors = (one.varying(values - one.predicted) for values in (one.given, corrected))
    old, new = (np.bincount(frame, np.square(error).sum(axis=1)) for error in errors)
    votes = np.sign(old - new)[np.abs(old - new) > 0.01 * old]  # a frame that it hardly changes abstains
    is_certain = len(votes) > 0 and votes.sum() > CERTAINTY * len(votes) ** 0.5
    return is_certain and after < min(FITS, before / FAR_BETTER)


def _warning(label: Quantity, misreading: Misreading, suspicions: list[_Suspicion]) -> str:
    groups = first_few([one.comparison.group.name for one in suspicions], SHOWN)
    before = _rms(np.array([one.comparison.scatter(one.comparison.given) for one in suspicions]))
    after = _rms(np.array([one.comparison.scatter(one.corrected) for one in suspicions]))
    return (
        f"The {label.noun} labels of {groups} fit the model far better {misreading.words}: their scatter about its "
        f"predictions falls from {before:.2g} to {after:.2g} {label.metric_unit}. Check how they were written; if it "
        f"is so, {misreading.mend}, and train again"
    )


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2)))
