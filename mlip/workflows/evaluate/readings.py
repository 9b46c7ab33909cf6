"""Tell from a model's predictions for a few frames in which of several units, signs or orders their labels are."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from ase import Atoms
from numpy.linalg import norm

from mlip.config.schema import DataConfig
from mlip.core.errors import UserError
from mlip.core.quantities import INPUTS, LABELS
from mlip.graph.neighbors import periodic_volume
from mlip.integrations.model import Model
from mlip.readers.conventions import DEFAULTS, convention_of
from mlip.readers.labels import head_name, read_labels
from mlip.readers.raw import RawFrame
from mlip.readers.sources import Source
from mlip.readers.units import LENGTH_UNITS, Convention, units_of

PREDICTED = 8  # frames of a sample
CLEARLY_WORSE = 1.5  # a reading's misfit, over that of the best
NEGLIGIBLE = 0.3  # of the model's error: labels that differ by less give the same figures

Compared = dict[str, np.ndarray]  # each label as it is read and as it is predicted: [2, values]


@dataclass(frozen=True)
class FileSample:
    source: Source
    kind: str | None  # the config_type of all its frames, where that matters
    frames: Sequence[RawFrame]


@dataclass(frozen=True)
class Judgement:
    proven: dict[str, Any] = field(default_factory=dict)  # settings whose other values fit clearly worse
    doubtful: set[str] = field(default_factory=set)  # those that matter, and are not proven


def judge_readings(model: Model, sample: FileSample, config: DataConfig, settings: Mapping[str, Any]) -> Judgement:
    """Try every mix of the defaults and the values in `settings`, which are fields of `Convention`."""
    choices = {key: _choices(key, setting) for key, setting in settings.items()}
    given, mixes = convention_of(config, sample.source, sample.kind), itertools.product(*choices.values())
    readings = [replace(given, **dict(zip(choices, mix, strict=True))) for mix in mixes]
    frames = []
    for frame in sample.frames[:: -(-len(sample.frames) // PREDICTED)]:
        with contextlib.suppress(UserError):  # the evaluation meets the same fault, and names its place
            frames.append(_compared(model, frame, config, readings))
    compared = {reading: _joined([frame[reading] for frame in frames]) for reading in readings}
    best, judgement = min(readings, key=lambda reading: _misfit(compared[reading])), Judgement()
    for key, values in choices.items() if frames else ():
        rivals = [compared[replace(best, **{key: value})] for value in values if value != getattr(best, key)]
        rivals = [rival for rival in rivals if key == "length_unit" or _differ(compared[best], rival)]
        if not all(_is_clearly_better(compared[best], rival) for rival in rivals):
            judgement.doubtful.add(key)
        elif rivals:
            judgement.proven[key] = getattr(best, key)
    return judgement


def _choices(key: str, setting: Any) -> list[Any]:
    values = setting.values() if isinstance(setting, dict) else [setting]
    return list(dict.fromkeys([DEFAULTS[key], *(tuple(one) if isinstance(one, list) else one for one in values)]))


def _compared(
    model: Model, frame: RawFrame, config: DataConfig, readings: Sequence[Convention]
) -> dict[Convention, Compared]:
    head = head_name(frame.info, config.head_by) or config.head
    compared, predictions = {}, dict[str, dict[str, Any]]()
    for reading in readings:
        units = units_of(frame, config, reading)
        positions, cell = (LENGTH_UNITS[units.length] * values for values in (frame.positions, frame.cell))
        labels = read_labels(frame, config, units, periodic_volume(cell, frame.pbc)).values
        if units.length not in predictions:
            state = {one.name: labels[one.name] for one in INPUTS if one.name in labels}
            atoms = Atoms(frame.numbers, positions, cell=cell, pbc=frame.pbc, info=state)
            predictions[units.length] = model.predict(atoms, head=head if head in model.heads else model.heads[0])
        found = predictions[units.length]
        names = [one.name for one in LABELS if one.name in found and np.isfinite(labels.get(one.name, np.nan)).all()]
        compared[reading] = {name: np.reshape([labels[name], found[name]], (2, -1)) for name in names}
    return compared


def _joined(frames: Sequence[Compared]) -> Compared:
    names = {name for frame in frames for name in frame}
    return {name: np.hstack([frame[name] for frame in frames if name in frame]) for name in sorted(names)}


def _misfit(compared: Compared) -> float:
    """Return the product of the labels' relative errors, each at most 1.

    A label that fits in no reading thus counts for nothing. Otherwise a poor model would choose the smallest labels.
    """
    sizes = [(norm(read - found), np.sqrt(norm(read) * norm(found))) for read, found in compared.values()]
    return float(np.prod([max(error / size, 1e-9) for error, size in sizes if error < size]))


def _is_clearly_better(best: Compared, other: Compared) -> bool:
    """Judge by the values in which they differ: a model's error in the pressure would drown two swapped shears."""
    differing = {name: (values != other[name]).any(0) for name, values in best.items()}
    ours, theirs = ({name: one[name][:, chosen] for name, chosen in differing.items()} for one in (best, other))
    return _misfit(theirs) > CLEARLY_WORSE * _misfit(ours)


def _differ(best: Compared, other: Compared) -> bool:
    return any(norm(read - other[name][0]) > NEGLIGIBLE * norm(read - found) for name, (read, found) in best.items())
