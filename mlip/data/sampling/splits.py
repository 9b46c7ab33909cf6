"""Divide frames into training, validation and test sets."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from mlip.config.schema import DataConfig
from mlip.core.conditions import Conditions
from mlip.core.quantities import LABELS
from mlip.core.text import counted
from mlip.data.frames import Frames
from mlip.data.sampling import heads
from mlip.data.sampling.cleaning import Cleaning
from mlip.data.sampling.draw import Draw, can_spare, subset
from mlip.data.sampling.groups import is_among
from mlip.readers.sources import Source, roles_of, set_names

SHARED = "shared_frames"  # in `data.accept`, it lets a frame stay in several sets


@dataclass(frozen=True)
class Splits:
    frames: Frames  # all that were read
    train: Frames
    valid: Frames
    tests: dict[str, Frames]
    isolated: Frames  # lone atoms, which set reference energies
    unlabelled: Frames
    left_out: Frames  # copies and neighbours of held-out frames, and what keys such as data.drop_outliers leave out
    notes: list[str]  # how the sets were drawn, and how many frames were masked, weighted or left out
    split: dict[str, Any]  # for split.json: which frames of which file are in which set

    def named(self) -> dict[str, Frames]:
        tests = {name if name.startswith("test") else f"test {name}": frames for name, frames in self.tests.items()}
        return {"train": self.train, "valid": self.valid} | tests

    def numbered(self, conditions: Conditions) -> Self:
        """Return the same sets, with their heads numbered as a model with these conditions has them."""
        whole = heads.numbered(self.frames, conditions)
        names = "frames", "train", "valid", "isolated", "unlabelled", "left_out"
        sets: dict[str, Any] = {name: whole.select(getattr(self, name).rows) for name in names}
        return replace(self, **sets, tests={name: whole.select(test.rows) for name, test in self.tests.items()})


class _Sets(NamedTuple):
    train: Frames
    valid: Frames
    tests: dict[str, Frames]


def split_frames(cleaning: Cleaning, sources: list[Source], config: DataConfig) -> Splits:
    """Return the sets. Frames are left out after the draw, so that runs with and without them are judged alike."""
    frames, roles = cleaning.frames, roles_of(sources)
    origin = frames.column("source")
    role = np.array([{"valid": 1, "test": 2}.get(role or "", 0) for role in roles], np.int8)[origin]
    labelled, is_marked = is_labelled(frames, config), _marked_as_test(frames, config) & (role != 2)
    lone = frames.column("lone") & labelled & (role != 2) & ~is_marked
    usable = labelled & ~lone & ~is_marked

    train, valid = frames.select(usable & (role == 0)), frames.select(usable & (role == 1))
    test_sources = [index for index, role in enumerate(roles) if role == "test"]
    names = set_names([sources[index] for index in test_sources])
    tests = dict(zip(names, by_source(frames.select(usable), test_sources), strict=True))
    notes = list(cleaning.notes)
    if len(marked := frames.select(labelled & is_marked)):
        tests["marked" if "test" in tests else "test"] = marked
        notes.append(f"set=test makes a test set of {counted(len(marked), 'frame')}")

    given = _Sets(train, valid, tests)
    train, valid, tests = _in_one_set(given, cleaning, config, notes)
    draw = Draw(train, config, cleaning.not_trained)
    # A given set that held nothing but copies is drawn anew.
    if not any(map(len, tests.values())) and (not any(roles) or any(map(len, given.tests.values()))):
        tests = {"test": draw.hold_out(config.test_fraction, "test")}
    if not len(valid) and ("valid" not in roles or len(given.valid)):
        valid = draw.hold_out(config.valid_fraction, "validation")
    notes += draw.notes
    # Groups by file or by a key can have copies of each other's frames.
    train, valid, tests = _in_one_set(_Sets(draw.rest, valid, tests), cleaning, config, notes)

    if config.drop_outliers != "false":
        notes.append(_outliers_note(cleaning, _Sets(train, valid, tests), config))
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
    return Splits(frames, train, valid, tests, isolated, **others, notes=notes, split=record)


def is_labelled(frames: Frames, config: DataConfig) -> np.ndarray:
    """Return which frames have a label. An optional one that was merely found does not count, so it moves no frame."""
    return np.any([frames.has(one.name) for one in LABELS if not one.is_optional or config.key(one.name)], axis=0)


def _marked_as_test(frames: Frames, config: DataConfig) -> np.ndarray:
    """Return which frames have `set=test` in their info, as n2p2 marks them."""
    marked = np.zeros(len(frames), bool)
    if config.group_by == "auto" or SHARED not in config.accept:  # both set together keep the plain seeded split
        has_key = np.array(["set" in record["present"] for record in frames.store.records])
        for index in np.flatnonzero(has_key[frames.column("source")]).tolist():
            marked[index] = frames.info(index).get("set") == "test"
    return marked


def _in_one_set(sets: _Sets, cleaning: Cleaning, config: DataConfig, notes: list[str]) -> _Sets:
    """Return the sets with no frame in two of them, and add to the `notes` what that took.

    A test set stays whole, and then the validation set, unless training cannot spare the frames.
    """
    if SHARED in config.accept:
        return sets

    def without(frames: Frames, name: str, others: list[Frames], where: str) -> Frames:
        if count := int((is_copy := is_among(frames, others)).sum()):
            notes.append(f"Left {counted(count, 'frame')} out of {name}, since {where} has the same")
        return frames.select(~is_copy)

    train, valid, tests = sets
    trained, tested = cleaning.kept(train), [cleaning.kept(test, is_test=True) for test in tests.values()]
    if can_spare(trained, is_among(trained, tested)):
        train = without(train, "training", tested, "a test set")
    else:
        tests = {name: without(test, f"the test set {name}", [trained], "training") for name, test in tests.items()}
        tested = [cleaning.kept(test, is_test=True) for test in tests.values()]
    valid = without(valid, "validation", tested, "a test set")
    trained, validated = cleaning.kept(train), [cleaning.kept(valid)]
    if can_spare(trained, is_among(trained, validated)):
        return _Sets(without(train, "training", validated, "the validation set"), valid, tests)
    return _Sets(train, without(valid, "validation", [trained], "training"), tests)


def _outliers_note(cleaning: Cleaning, sets: _Sets, config: DataConfig) -> str:
    of_train, of_valid = cleaning.dropped_outliers(sets.train), cleaning.dropped_outliers(sets.valid)
    of_tests = sum(cleaning.dropped_outliers(test, is_test=True) for test in sets.tests.values())
    counts = f"{of_train:,} training, {of_valid:,} validation and {of_tests:,} test frames"
    return f"data.drop_outliers={config.drop_outliers} leaves out {counts}"


def by_source(frames: Frames, sources: list[int]) -> list[Frames]:
    """Return the frames of each of these sources. `frames` must be in the cache's order."""
    origin = frames.column("source")
    starts, stops = np.searchsorted(origin, sources), np.searchsorted(origin, sources, side="right")
    return [frames.select(np.arange(start, stop)) for start, stop in zip(starts, stops, strict=True)]


def _ranges(frames: Frames) -> dict[str, str]:
    """Return each file's frames as ranges such as `0-16,18`, counted from 0 with both ends included."""
    record = {}
    sources = np.unique(frames.column("source")).tolist()
    for source, part in zip(sources, by_source(frames, sources), strict=True):
        numbers = part.column("frame")
        breaks = np.flatnonzero(np.diff(numbers) != 1)
        runs = zip(numbers[np.append(0, breaks + 1)].tolist(), numbers[np.append(breaks, -1)].tolist(), strict=True)
        record[frames.store.names[source]] = ",".join(f"{a}-{b}" if a < b else str(a) for a, b in runs)
    return record
