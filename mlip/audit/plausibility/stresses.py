"""Gather evidence about the order, the unit and the sign of the stress from a linear potential fitted to the forces."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from mlip.audit.plausibility.comparisons import CLOSE, LEAST_FACTOR, RELATED, GroupTerms, fitted
from mlip.audit.plausibility.evidence import Evidence, rounded
from mlip.audit.plausibility.groups import LEAST_FRAMES, Group
from mlip.audit.plausibility.physics import stress_evidence
from mlip.audit.plausibility.sample import shear
from mlip.config.schema import VOIGT_NAMES
from mlip.core.findings import Level
from mlip.readers.units import Convention

# Files give a stress in these orders: with the shear components in any order, or as a triangle of the matrix by rows.
STRESS_ORDERS = [VOIGT_NAMES[:3] + order for order in itertools.permutations(VOIGT_NAMES[3:])]
STRESS_ORDERS += [("xx", "xy", "xz", "yy", "yz", "zz"), ("xx", "xy", "yy", "xz", "yz", "zz")]

LEAST_DIRECTIONS = 2.5  # the stresses must span so many of the five directions of shear
HUGE_SHEAR = 1.0  # eV/Å³: no solid bears more
# Frames must prefer another order by so many standard deviations: in one group, in one that fits it very well, in one
# that counts beside others, and in those together.
SURE, LIKELY, LEANING, SURE_TOGETHER = 2.7, 2.2, 1.6, 3.0
FIRM, VERY_CLOSE = 0.65, 0.9  # mean cosines between stresses and their predictions


class StressModel:
    """This linear potential is fitted to the forces of all groups, and predicts their stresses."""

    def __init__(self, groups: Sequence[GroupTerms]) -> None:
        self.coefficients = fitted(groups) if any(one.frames.has("stress").any() for one in groups) else None
        fits = [] if self.coefficients is None else [(one, *one.force_fit(self.coefficients)) for one in groups]
        # These are the groups whose forces it follows, in direction and roughly in size.
        followed = [(one, slope) for one, agreement, slope in fits if agreement > 0.45 and 0.3 < slope < 3]
        self.followed = [one for one, _ in followed]
        if self.coefficients is not None and followed:  # a rough fit is too weak throughout
            self.coefficients *= np.median([slope for _, slope in followed])

    def stresses(self, one: GroupTerms) -> tuple[np.ndarray, np.ndarray, bool] | None:
        """Return a group's stresses, their predictions, and whether they vary in enough ways to rule out chance."""
        if self.coefficients is None:
            return None
        has = one.frames.has("stress")
        given, predicted = one.frames.column("stress")[has], one.terms.stress[has] @ self.coefficients
        if len(given) >= LEAST_FRAMES:  # a model's constant error would pass for the agreement of all frames
            given, predicted = given - np.median(given, axis=0), predicted - np.median(predicted, axis=0)
        sizes = np.linalg.norm(shear(predicted), axis=1)
        if not (is_sheared := sizes > 1e-6).any():
            return None
        strengths = np.linalg.svd(shear(predicted)[is_sheared] / sizes[is_sheared, None], compute_uv=False) ** 2
        is_rich = strengths.sum() ** 2 > LEAST_DIRECTIONS * (strengths @ strengths)
        is_known = any(set(one.frames.elements) <= set(other.frames.elements) for other in self.followed)
        return given[is_sheared], predicted[is_sheared], bool(is_rich and is_known)


def stress_order_evidence(groups: Sequence[GroupTerms], model: StressModel) -> Iterator[list[Evidence]]:
    """Yield each group's evidence. Groups that lean towards the same other order prove it together."""
    fits = [_OrderFit(one.group, *compared) if (compared := model.stresses(one)) else None for one in groups]
    leaning = [fit for fit in fits if fit and fit.certainty > LEANING]
    for fit in fits:
        if not fit or fit.agreement < RELATED:
            yield []
            continue
        together = _certainty(np.concatenate([[], *(other.gains for other in leaning if other.best == fit.best)]))
        needed = LIKELY if fit.agreement > VERY_CLOSE else SURE
        is_proof = fit.certainty > needed or (fit in leaning and together > SURE_TOGETHER)
        seen = (
            f"the stress follows the forces far better in the order {' '.join(fit.best)}: its correlation with what "
            f"they imply rises from {abs(fit.as_read.mean()):.2f} to {fit.agreement:.2f}"
        )
        level = Level.FAIL if is_proof else Level.CAUTION if fit.certainty > LIKELY else Level.NOTE
        yield [Evidence("stress_order", seen, level, fit.cost)]


class _OrderFit:
    """This fit says how well a group's stresses follow their predictions in each order, in any unit and sign."""

    def __init__(self, group: Group, given: np.ndarray, predicted: np.ndarray, is_rich: bool) -> None:
        self.cosines = {one: _frame_cosines(given[:, group.stress_places(one)], predicted) for one in STRESS_ORDERS}
        self.best = max(self.cosines, key=lambda order: abs(self.cosines[order].sum()))
        self.as_read, of_best = _frame_cosines(given, predicted), self.cosines[self.best]
        self.agreement = abs(of_best.mean())
        self.gains = np.sign(of_best.sum()) * (of_best - self.as_read)
        if self.agreement < VERY_CLOSE:  # frames in a row with much the same stress, as in a relaxation, count as one
            runs = np.cumsum([0, *(_frame_cosines(given[1:], given[:-1]) < CLOSE)])
            self.gains = np.bincount(runs, self.gains) / np.bincount(runs)
        is_far_better = self.agreement > 0.6 and self.gains.mean() > 0.3 * (1 - self.agreement)
        self.certainty = _certainty(self.gains) if is_rich and is_far_better else 0.0

    def cost(self, convention: Convention) -> float:
        cosines = self.cosines.get(convention.stress_order, self.as_read)
        return len(cosines) * (self.agreement - abs(cosines.mean())) / max(1 - self.agreement, 0.1)


def _certainty(gains: np.ndarray) -> float:
    """Return by how many standard deviations the frames gain, if a gain were as likely as a loss."""
    return float(gains.sum() / np.sqrt(gains @ gains + 1e-9))


def stress_size_evidence(one: GroupTerms, model: StressModel) -> tuple[list[Evidence], bool]:
    """Return the evidence, and whether it is strong enough to settle the unit and the sign."""
    if not (compared := model.stresses(one)):
        return [], False
    given, predicted, is_rich = compared
    agreement = _frame_cosines(given, predicted).mean()
    sizes = [np.linalg.norm(shear(values), axis=1) for values in (given, predicted)]
    factor = float(np.sign(agreement) * np.median(sizes[0] / sizes[1]))
    if abs(agreement) < RELATED / 2 or not factor:
        return [], False
    is_clear = is_rich and len(given) >= LEAST_FRAMES
    # A model that has not seen the forces of this structure may well take it for an unstable one.
    is_sure = is_clear and abs(agreement) > FIRM and one in model.followed
    seen = f"the stress is about {rounded(factor)} times what the forces imply"
    if is_sure:
        return stress_evidence(one.group, factor, 0.35, seen, LEAST_FACTOR), True
    # Relaxed cells have next to no stress, whatever a rough model says. So only a huge factor proves anything here.
    is_large = abs(factor) > 1 and (is_clear or np.median(sizes[0]) > HUGE_SHEAR)
    limit = LEAST_FACTOR**2 if is_large else np.inf
    return stress_evidence(one.group, factor, 0.7, seen, limit, proves_sign=False), False


def _frame_cosines(given: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Return each frame's cosine between two stresses, without their pressures, which forces hardly determine."""
    first, second = shear(given), shear(predicted)
    return (first * second).sum(axis=1) / (np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1) + 1e-300)
