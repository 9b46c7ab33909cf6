"""Judge the errors of energy differences, and their order, among frames of one config_type and composition."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mlip.core.conditions import State
from mlip.core.findings import Finding, Level
from mlip.core.text import Table, counted
from mlip.data.frames import Frames
from mlip.evaluation.grouping import force_sizes, group_numbers, lowest_in_groups, ranks_in_groups, substances
from mlip.evaluation.tables import MOST_TYPES, milli, short_formula, shortened
from mlip.evaluation.verdict import grade_by_spread
from mlip.scoring.scores import Scores

CLEAR_GAP = 0.002  # eV/atom: the order of closer frames is not judged
WRONG_SHARES = (0.25, 0.5)  # misordered share of the pairs with a clear gap: caution, failure. A coin gets half wrong.
FEWEST_WRONG = 3  # pairs
FRAMES_TO_FAIL = 10
AT_REST = 0.1  # eV/Å, the RMS of the forces: such frames are structures that a scientist would compare
MISSED_AT_REST, MISSED_IN_MOTION = 0.005, 0.01  # eV/atom: how far above the lowest frame the model's choice may lie
CHANCE = 0.05  # this share of many groups may be out of order with no fault worth a caution
PAIRED = 64  # frames of a group that are compared in pairs, spread evenly over its energies
MOST_GROUPS = 1000  # the most groups of a set that are described
CAPTION = (
    "Like frames share their config_type and composition. The spread is the RMS difference between two of them, "
    f"and the RMSE is its error. The order is judged for pairs more than {1000 * CLEAR_GAP:g} meV/atom apart."
)


@dataclass(frozen=True)
class Differences:
    """These are the errors of energy differences in one group of frames, in eV/atom."""

    set: str
    config_type: str | None
    formula: str
    state: State
    frames: int
    spread: float  # the RMS difference of two frames' reference energies
    rmse: float  # the RMS error of such a difference
    pairs: int  # pairs of frames with a clear gap
    wrong_pairs: int  # those that the model puts in the wrong order
    lowest: str  # the origin of the frame with the lowest reference energy
    lowest_predicted: str
    missed_by: float  # how far the model's lowest frame lies above the true one, by the reference
    is_at_rest: bool  # both of those frames have small forces
    has_wrong_lowest: bool
    level: Level

    @property
    def name(self) -> str:
        kind = f" of config_type {shortened(self.config_type)}" if self.config_type else ""
        state = f" with {self.state}" if self.state != State() else ""
        return f"{self.formula} frames{kind}{state} on {self.set}"


def energy_differences(scores: Scores) -> list[Differences]:
    """Return the errors in each group of at least two like frames, the worst first."""
    usable = scores.frames.has("energy") & (scores.frames.weights > 0) & np.isfinite(scores.energy)
    if usable.sum() < 2:
        return []
    frames = scores.frames.select(usable)
    reference, predicted = frames.column("energy") / frames.sizes, scores.energy[usable] / frames.sizes
    groups = group_numbers(frames.column("type_hash"), substances(frames))
    sizes = np.bincount(groups)
    spread, rmse = _rms_difference(groups, reference), _rms_difference(groups, predicted - reference)
    pairs, wrong = _count_pairs(groups, reference, predicted)

    lowest, chosen = lowest_in_groups(groups, reference), lowest_in_groups(groups, predicted)
    missed_by, forces = reference[chosen] - reference[lowest], force_sizes(frames)
    is_at_rest = np.maximum(forces[lowest], forces[chosen]) < AT_REST
    # Among snapshots of dynamics nobody asks which is the lowest, unless the model's choice is an ordinary one.
    wrong_lowest = missed_by > np.where(is_at_rest, MISSED_AT_REST, np.maximum(MISSED_IN_MOTION, spread / math.sqrt(2)))

    shares = np.where(wrong >= FEWEST_WRONG, wrong / np.maximum(pairs, 1), 0)
    levels = np.where(wrong_lowest | (shares > WRONG_SHARES[0]), Level.CAUTION, Level.PASS)
    levels[(shares > WRONG_SHARES[1]) & (sizes >= FRAMES_TO_FAIL) & (wrong >= FRAMES_TO_FAIL)] = Level.FAIL
    by_spread = grade_by_spread(rmse / math.sqrt(2), spread / math.sqrt(2), sizes, frames.sizes[lowest])
    levels = np.maximum(levels, np.minimum(by_spread, Level.CAUTION))

    worst_first = np.lexsort((-rmse, ~(wrong_lowest & is_at_rest), -levels))
    return [
        Differences(
            scores.name,
            *_describe(frames, lowest[group]),
            frames=int(sizes[group]),
            spread=float(spread[group]),
            rmse=float(rmse[group]),
            pairs=int(pairs[group]),
            wrong_pairs=int(wrong[group]),
            lowest=frames.origin(lowest[group]),
            lowest_predicted=frames.origin(chosen[group]),
            missed_by=float(missed_by[group]),
            is_at_rest=bool(is_at_rest[group]),
            has_wrong_lowest=bool(wrong_lowest[group]),
            level=Level(levels[group]),
        )
        for group in worst_first[sizes[worst_first] > 1][:MOST_GROUPS]
    ]


def _describe(frames: Frames, index: int) -> tuple[str | None, str, State]:
    one = frames.select([index])
    atoms, state = one.atoms(0), State(one.column("charge").item(), one.column("spin").item())
    return one.config_type(0), short_formula(atoms, is_reduced=atoms.pbc.any() and not state.charge), state


def _rms_difference(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return each group's RMS difference over all pairs of frames, which is the root of twice the variance."""
    sizes = np.bincount(groups)
    deviations = values - (np.bincount(groups, values) / sizes)[groups]
    return np.sqrt(2 * np.bincount(groups, deviations**2) / np.maximum(sizes - 1, 1))


def _count_pairs(groups: np.ndarray, reference: np.ndarray, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Count each group's pairs of frames with a clear gap, and those of them that the model misorders."""
    sizes, ranks = np.bincount(groups), ranks_in_groups(groups, reference)
    strides = -(-sizes // PAIRED)
    kept = np.flatnonzero(ranks % strides[groups] == 0)
    kept = kept[np.lexsort((ranks[kept], groups[kept]))]
    groups, reference, predicted = groups[kept], reference[kept], predicted[kept]
    pairs, wrong = np.zeros((2, len(sizes)), np.int64)
    for apart in range(1, min(PAIRED, sizes.max())):
        low, high = slice(None, -apart), slice(apart, None)
        is_clear = (groups[low] == groups[high]) & (reference[high] - reference[low] > CLEAR_GAP)
        pairs += np.bincount(groups[low][is_clear], minlength=len(sizes))
        wrong += np.bincount(groups[low][is_clear & (predicted[high] <= predicted[low])], minlength=len(sizes))
    return pairs, wrong


def judge_differences(groups: Sequence[Differences]) -> list[Finding]:
    """Return one finding, on the worst group, or none if no two frames can be told apart."""
    faulty = [group for group in groups if group.level > Level.PASS]
    if not faulty:
        pairs, wrong = sum(group.pairs for group in groups), sum(group.wrong_pairs for group in groups)
        text = f"The energies are in the right order in {pairs - wrong:,} of {counted(pairs, 'pair')} of like frames."
        return [Finding(Level.PASS if wrong <= WRONG_SHARES[0] * pairs else Level.NOTE, text)] if pairs else []
    worst = max(faulty, key=lambda group: (group.level, group.has_wrong_lowest and group.is_at_rest))
    is_chance = len(faulty) < CHANCE * len(groups) and worst.level < Level.FAIL
    level = Level.NOTE if is_chance and not (worst.has_wrong_lowest and worst.is_at_rest) else worst.level
    others = f" Of {len(groups):,} groups, {len(faulty):,} have such faults." if faulty[1:] else ""
    return [Finding(level, _fault(worst) + others)]


def _fault(group: Differences) -> str:
    text = f"Among the {group.frames:,} {group.name}, "
    if group.wrong_pairs > WRONG_SHARES[0] * group.pairs or group.has_wrong_lowest:
        text += f"the energies are in the wrong order in {group.wrong_pairs:,} of {counted(group.pairs, 'pair')}."
    else:
        text += f"energy differences of {milli(group.spread)} meV/atom have an RMSE of {milli(group.rmse)}."
    if group.has_wrong_lowest:
        gap = f"{milli(group.missed_by)} meV/atom above {group.lowest}"
        text += f" The model's lowest is {group.lowest_predicted}, which the data puts {gap}."
    return text


def difference_table(groups: Sequence[Differences]) -> Table:
    shown = sorted(groups, key=lambda group: -group.level)[:MOST_TYPES]
    texts = {
        "set": [group.set for group in shown],
        "config_type": [group.config_type or "" for group in shown],
        "formula": [group.formula for group in shown],
        "state": [str(group.state) for group in shown] if any(group.state != State() for group in shown) else [],
    }
    texts = {head: column for head, column in texts.items() if any(column)}
    rows = []
    for *cells, group in zip(*texts.values(), shown, strict=True):
        wrong = f"{group.wrong_pairs:,} of {group.pairs:,}" if group.pairs else "-"
        errors = milli(group.spread), milli(group.rmse), wrong, milli(group.missed_by)
        rows.append([*cells, f"{group.frames:,}", *errors])
    numbers = [("frames", ""), ("spread", "meV/atom"), ("RMSE", "meV/atom"), ("wrong order", "pairs")]
    columns = [*((head, "") for head in texts), *numbers, ("lowest missed by", "meV/atom")]
    of_many = f": the worst {len(shown)} groups" if len(groups) > len(shown) else ""
    return Table(f"Energy differences between like frames{of_many}", columns, rows, len(texts))
