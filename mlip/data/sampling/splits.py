"""Dividing frames into training, validation and test sets."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mlip.config.schema import DataConfig
from mlip.data.cache.frames import Frames
from mlip.data.readers.sources import Source, roles_of, set_names
from mlip.data.sampling.cleaning import Cleaning
from mlip.data.sampling.groups import group_identities
from mlip.data.sampling.hashing import digest, scramble
from mlip.data.sampling.subsets import subset
from mlip.quantities import LABELS
from mlip.text import counted

MAX_HELD_OUT = 5_000  # frames in a seeded validation or test set; more would cost time and add no precision


@dataclass(frozen=True, kw_only=True)
class Splits:
    train: Frames
    valid: Frames
    tests: dict[str, Frames]
    isolated: Frames  # lone atoms, which set reference energies
    unlabelled: Frames
    left_out: Frames  # by data.drop_outliers, data.config_type_weights, data.head_weights or data.train_size
    notes: list[str]  # how many frames each of those keys, and data.mask_fixed_atoms, touched
    split: dict[str, Any]  # for split.json: which frames of which file are in which set

    def named(self) -> dict[str, Frames]:
        tests = {name if name.startswith("test") else f"test {name}": frames for name, frames in self.tests.items()}
        return {"train": self.train, "valid": self.valid} | tests

    def taken_from(self, whole: Frames) -> dict[str, Any]:
        """The fields, with the same rows of another view of the whole cache."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(Splits)}
        fields |= {name: whole.select(part.rows) for name, part in fields.items() if isinstance(part, Frames)}
        return fields | {"tests": {name: whole.select(test.rows) for name, test in self.tests.items()}}


def split_frames(cleaning: Cleaning, sources: list[Source], config: DataConfig) -> Splits:
    """Frames are left out after the draw, so that runs with and without them are judged on the same frames."""
    frames, roles = cleaning.frames, roles_of(sources)
    origin = frames.column("source")
    role = np.array([{"valid": 1, "test": 2}.get(role or "", 0) for role in roles], np.int8)[origin]
    labelled = is_labelled(frames, config)
    lone = frames.column("lone") & labelled & (role != 2)
    usable = labelled & ~lone

    train, valid = frames.select(usable & (role == 0)), frames.select(usable & (role == 1))
    test_sources = [index for index, role in enumerate(roles) if role == "test"]
    names = set_names([sources[index] for index in test_sources])
    tests = dict(zip(names, by_source(frames.select(usable), test_sources), strict=True))

    draw = _Draw(train, config, cleaning.not_trained)
    if not any(roles):
        train, tests["test"] = draw.hold_out(train, config.test_fraction)
    if "valid" not in roles:
        train, valid = draw.hold_out(train, config.valid_fraction)

    notes = list(cleaning.notes)
    if config.drop_outliers != "false":
        notes.append(_outliers_note(cleaning, train, valid, tests, config))
    train, valid, isolated = cleaning.kept(train), cleaning.kept(valid), cleaning.kept(frames.select(lone))
    tests = {name: kept for name, test in tests.items() if len(kept := cleaning.kept(test, is_test=True))}
    if config.train_size:
        whole, train = len(train), subset(train, config.train_size, config.split_seed)
        notes.append(f"data.train_size={config.train_size} keeps {len(train):,} of {counted(whole, 'training frame')}")
    is_left_out = labelled.copy()
    for part in (train, valid, isolated, *tests.values()):
        is_left_out[part.rows] = False

    others = {"unlabelled": frames.select(~labelled), "left_out": frames.select(is_left_out)}
    record = {
        "seed": config.split_seed,
        "group_by": config.group_by,
        "train": _ranges(train),
        "valid": _ranges(valid),
        "tests": {name: _ranges(test) for name, test in tests.items()},
        "isolated_atoms": _ranges(isolated),
        **{name: _ranges(part) for name, part in others.items()},
    }
    return Splits(train=train, valid=valid, tests=tests, isolated=isolated, **others, notes=notes, split=record)


def is_labelled(frames: Frames, config: DataConfig) -> np.ndarray:
    """[frames]. An optional label that was merely found does not count, so it changes no split."""
    return np.any([frames.has(one.name) for one in LABELS if not one.is_optional or config.key(one.name)], axis=0)


def _outliers_note(
    cleaning: Cleaning, train: Frames, valid: Frames, tests: dict[str, Frames], config: DataConfig
) -> str:
    of_train, of_valid = cleaning.dropped_outliers(train), cleaning.dropped_outliers(valid)
    of_tests = sum(cleaning.dropped_outliers(test, is_test=True) for test in tests.values())
    counts = f"{of_train:,} training, {of_valid:,} validation and {of_tests:,} test frames"
    return f"data.drop_outliers={config.drop_outliers} leaves out {counts}"


def by_source(frames: Frames, sources: list[int]) -> list[Frames]:
    """The frames of each of these sources; `frames` is in the cache's order."""
    origin = frames.column("source")
    starts, stops = np.searchsorted(origin, sources), np.searchsorted(origin, sources, side="right")
    return [frames.select(np.arange(start, stop)) for start, stop in zip(starts, stops, strict=True)]


def _ranges(frames: Frames) -> dict[str, str]:
    """Each file's frames as ranges such as `0-16,18`, counted from 0 with both ends included."""
    record = {}
    sources = np.unique(frames.column("source")).tolist()
    for source, part in zip(sources, by_source(frames, sources), strict=True):
        numbers = part.column("frame")
        breaks = np.flatnonzero(np.diff(numbers) != 1)
        runs = zip(numbers[np.append(0, breaks + 1)].tolist(), numbers[np.append(breaks, -1)].tolist(), strict=True)
        record[frames.store.names[source]] = ",".join(f"{a}-{b}" if a < b else str(a) for a, b in runs)
    return record


@dataclass(frozen=True)
class _Draw:
    """Draws whole groups from a pool of frames, by a hash of the seed and each group's identity."""

    pool: Frames  # in the cache's order
    config: DataConfig
    not_trained: np.ndarray  # see `Cleaning`

    @cached_property
    def identities(self) -> np.ndarray:
        return group_identities(self.pool, self.config.group_by)

    def hold_out(self, frames: Frames, fraction: float) -> tuple[Frames, Frames]:
        """The rest of `frames`, and about this `fraction` of the pool."""
        wanted = min(round(fraction * len(self.pool)), MAX_HELD_OUT, len(frames) - 1)
        if wanted <= 0:
            return frames, frames.select([])
        of_frames = self.identities[np.searchsorted(self.pool.rows, frames.rows)]
        identities, group, sizes = np.unique(of_frames, return_inverse=True, return_counts=True)
        order = np.argsort(scramble(identities ^ np.uint64(digest(self.config.split_seed))), kind="stable")
        small = order[sizes[order] <= 2 * wanted]
        order = small if len(small) else order[[sizes[order].argmin()]]
        held = np.isin(group, order[: np.searchsorted(np.cumsum(sizes[order]), wanted) + 1])

        # The model can only learn elements that training sees, so a rare element's first group stays in training.
        composition, trainable = frames.composition(), ~self.not_trained[frames.rows]
        for element in set(frames.elements) - set(frames.select(trainable & ~held).elements):
            carriers = trainable & (composition[:, [element]].toarray().ravel() > 0)
            if carriers.any() and held[carriers].all():
                held &= group != group[carriers.argmax()]
        for values in frames.conditions().round().T:  # and so does that of a rare head, charge or spin
            for value in np.setdiff1d(values[trainable & held], values[trainable & ~held]):
                if held[carriers := trainable & (values == value)].all():
                    held &= group != group[carriers.argmax()]
        return frames.select(~held), frames.select(held)
