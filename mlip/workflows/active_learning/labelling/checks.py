"""Judge whether new labels have the units, signs and energy zero of the user's frames.

The last model is a witness that costs nothing. But a young model leads its own dynamics astray, and can then be wrong
by a sign, a factor of ten or an eV for each atom. So it convicts only on frames that it understands, and a calculator's
labels of the user's own frames overrule it.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from ase import Atoms

from mlip.audit.plausibility.sample import shear
from mlip.core.findings import Finding, Level
from mlip.core.quantities import ENERGY, FORCES, STRESS, Quantity

ALIGNED = 0.8  # the cosine from which two vectors point the same way
LEAST_OFFSET = 0.08  # eV/atom, so that an offset of 0.1 is found through a model's noise
PATH = 0.2  # Å; where a model knows the forces, an atom's energy error is less than its force error times this
LOST = 1.0  # eV/Å of force error. A model gets the direction of a breaking bond's force right without knowing it
LEAST_FORCE, CLEAR_FORCE = 0.02, 0.3  # eV/Å: above a DFT code's noise, and above a teacher's error
HUGE_FORCE = 5.0  # eV/Å, which the median atom of a sound frame seldom feels
LEAST_SHEAR = 1e-3  # eV/Å³

Judged = dict[Quantity, Finding]  # INCOMPLETE where the witness cannot tell


@dataclass(frozen=True)
class Comparison:
    """A comparison sets labels beside what a witness says of them. Each array has a value for each frame, or NaN."""

    frames: Sequence[Atoms]
    witness: Sequence[Mapping[str, Any]]

    @cached_property
    def forces(self) -> np.ndarray:
        """Return the cosine, the ratio of the sizes and the witness's size, each for the frame's median atom."""
        return self._measured(FORCES, lambda forces: forces)

    @cached_property
    def shear(self) -> np.ndarray:
        """Return the measures of `forces` for the stress without its pressure, on which sound methods disagree."""
        return self._measured(STRESS, lambda stress: shear(stress[None]))

    @cached_property
    def energy_gaps(self) -> np.ndarray:
        return np.array([np.sum(one) for one in self.differences(ENERGY)]) / self.sizes

    @cached_property
    def force_errors(self) -> np.ndarray:
        return np.array([np.sqrt(np.mean(np.square(one))) for one in self.differences(FORCES)])

    @property
    def sizes(self) -> np.ndarray:
        return np.array([len(atoms) for atoms in self.frames])

    def _pairs(self, label: Quantity) -> Iterator[tuple[Any, Any]]:
        for atoms, said in zip(self.frames, self.witness, strict=True):
            yield atoms.calc.results.get(label.name), said.get(label.name)

    def differences(self, label: Quantity) -> list[Any]:
        return [np.nan if given is None or said is None else given - said for given, said in self._pairs(label)]

    def _measured(self, label: Quantity, as_rows: Callable[[np.ndarray], Any]) -> np.ndarray:
        measures = np.full((len(self.frames), 3), np.nan)
        for index, (given, said) in enumerate(self._pairs(label)):
            if given is not None and said is not None and np.any(said) and (label is FORCES or np.any(given)):
                given, said = np.asarray(as_rows(given)), np.asarray(as_rows(said))
                size, expected = np.linalg.norm([given, said], axis=2) + 1e-12
                cosine = (given * said).sum(axis=1) / (size * expected)
                measures[index] = np.median([cosine, size / expected, expected], axis=1)
        return measures.T


def repeats(frames: Sequence[Atoms]) -> Iterator[Finding]:
    """Find results that several frames share. A rounded number, or a zero, may be shared by a few of them."""
    for label in (FORCES, ENERGY, STRESS):
        values = [np.ravel(atoms.calc.results.get(label.name, 0)) for atoms in frames]
        counts = Counter(one.tobytes() for one in values if one.any())
        most = max(counts.values(), default=0)
        if most > (1 if label is FORCES else max(2, len(frames) / 2)):
            text = f"{most} different frames have the very same {label.name}, so one result was given again and again"
            yield Finding(Level.FAIL, text, name="repeated_result")
            return


def by_model(new: Comparison, own: Comparison) -> Judged:
    """Judge new labels by the model's predictions. `own` shows how well it knows the frames that it was trained on."""
    cosines, ratios, _ = own.forces[:, np.isfinite(own.forces[0])]
    is_trusted = len(cosines) > 0 and np.median(cosines) > ALIGNED
    # A model that has hardly begun to learn has the directions, with sizes that are all off by one factor.
    scale = np.median(ratios) if is_trusted else np.nan
    cosines, ratios = new.forces[0], new.forces[1] / scale
    is_alike = _within(ratios, 2.0)
    is_understood = is_alike & (cosines > 0.6)
    shear_cosines, shear_ratios = np.where(is_understood, new.shear[:2], np.nan) / [[1], [scale]]

    is_reversed = is_alike & (cosines < -ALIGNED)
    is_too_small = (ratios < 1 / 6) & (np.abs(cosines) > ALIGNED)
    is_too_large = (ratios > 15) & (cosines > ALIGNED) & (new.forces[1] * new.forces[2] > HUGE_FORCE)
    if _most(is_reversed) or np.clip(new.sizes[is_reversed] - 4, 0, None).sum() >= 6:  # or a few large frames
        forces = _reversed(FORCES, "the model's")
    elif _most(is_too_small) or _most(is_too_large) or _most((ratios < 1e-6) & (new.forces[2] > LEAST_FORCE)):
        forces = _scaled(FORCES, ratios, "the model's")
    elif _most(is_alike & (cosines < 0.3)):
        forces = Finding(Level.CAUTION, "the forces are unrelated to the model's", name="other_forces")
    else:
        forces = _vouched(np.all(cosines > 0.5) and _within(np.median(ratios), 1.5))

    if _most(shear_cosines < -0.7):
        stress = _reversed(STRESS, "the model's")
    elif _most((shear_ratios < 1 / 30) | (shear_ratios > 30)):
        stress = _scaled(STRESS, shear_ratios, "the model's")
    else:
        has_stress = np.isfinite(new.shear[0])
        stress = _vouched(not has_stress.any() or np.mean((shear_cosines > 0.5)[has_stress]) > 0.5)
    return {FORCES: forces, STRESS: stress, ENERGY: _offset_from_model(new, own, is_understood)}


def by_controls(controls: Comparison) -> Judged:
    """Judge a calculator by the user's labels of the same frames. A label that these say nothing of has no entry."""
    judged, whose = Judged(), "those of your own frames"
    for label, measures, least in ((FORCES, controls.forces, LEAST_FORCE), (STRESS, controls.shear, LEAST_SHEAR)):
        if not (is_telling := measures[2] > least).any():
            continue
        cosine, ratio, size = np.median(measures[:, is_telling], axis=1)
        # Another method has other sizes, and other directions with them. A unit changes only the sizes.
        allowed = 1.5 if abs(cosine) > 0.999 else 5.0 if label is FORCES and abs(cosine) > ALIGNED else 30.0
        if not _within(ratio, allowed):
            judged[label] = _scaled(label, np.array([ratio]), whose)
        elif cosine < -ALIGNED:
            judged[label] = _reversed(label, whose)
        elif cosine < ALIGNED or not _within(ratio, 1.5):
            level = Level.FAIL if label is FORCES and cosine < 0.4 and size > CLEAR_FORCE else Level.CAUTION
            text = (
                f"the {label.noun} labels differ from {whose}: {ratio:.2g} times the size, at a cosine of {cosine:.2f}"
            )
            judged[label] = Finding(level, text, name=f"other_{label.name}")
        else:
            judged[label] = _vouched(True)
    if len(gaps := controls.energy_gaps[np.isfinite(controls.energy_gaps)]):
        gap = np.abs(gaps).mean()
        judged[ENERGY] = _offset(Level.FAIL, gap, whose) if gap > LEAST_OFFSET else _vouched(True)
    return judged


def _offset_from_model(new: Comparison, own: Comparison, is_understood: np.ndarray) -> Finding:
    if not len(own_gaps := np.abs(own.energy_gaps[np.isfinite(own.energy_gaps)])):
        return _vouched(True)  # the new labels are the first energies, and set the zero
    gaps, errors = np.abs(new.energy_gaps), np.fmax(new.force_errors, np.median(np.nan_to_num(own.force_errors)))
    # On frames that it does not understand, a model can be off by a whole binding energy.
    explained = np.where(is_understood & (errors < LOST), PATH * errors, 1 + errors) + 2 * own_gaps.mean()
    is_off, is_unexplained = gaps > LEAST_OFFSET, gaps > np.maximum(explained, LEAST_OFFSET)
    if (_most(is_unexplained) and is_off.mean() > 0.7) or (gaps > 3 * explained + 1).any():
        return _offset(Level.FAIL, np.median(gaps[is_unexplained]), "the model's")
    if _most(is_off) and np.ptp(new.energy_gaps) < gaps.min() / 2:
        return _offset(Level.CAUTION, np.median(gaps), "the model's")
    # The model's own error may cancel an offset, so that must be small too.
    is_near = np.median(gaps) < LEAST_OFFSET / 2 and own_gaps.mean() < LEAST_OFFSET / 2
    return _vouched(is_near and np.all(gaps < LEAST_OFFSET + errors + own_gaps.max()))


def _within(ratios: Any, factor: float) -> Any:
    return (ratios > 1 / factor) & (ratios < factor)


def _most(holds: np.ndarray) -> bool:
    return bool(holds.sum() > max(2, len(holds) / 2))


def _vouched(is_sound: Any) -> Finding:
    return Finding(Level.PASS if is_sound else Level.INCOMPLETE, "")


def _reversed(label: Quantity, whose: str) -> Finding:
    likeness = "gradients have" if label is FORCES else "a pressure has"
    text = f"the {label.noun} labels have the opposite sign to {whose}, as {likeness}"
    return Finding(Level.FAIL, text, name=f"{label.name}_sign")


def _scaled(label: Quantity, ratios: np.ndarray, whose: str) -> Finding:
    ratio = np.nanmedian(ratios)
    text = f"the {label.noun} labels are about {ratio:.2g} times {whose}, so they are not in {label.unit}"
    return Finding(Level.FAIL, text, name=f"{label.name}_unit")


def _offset(level: Level, gap: float, whose: str) -> Finding:
    text = f"the energies are {gap:.2g} eV/atom from {whose}, so they seem to have another zero or unit"
    return Finding(level, text, name="energy_zero")
