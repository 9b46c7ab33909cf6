"""Dividing frames into training, validation and test sets."""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlip.config.schema import DataConfig
from mlip.data.cache.frames import Frames
from mlip.data.readers.sources import Source, set_names
from mlip.errors import UserError
from mlip.quantities import LABELS

MAX_HELD_OUT = 5_000  # frames in a seeded validation or test set; more would cost time and add no precision


@dataclass(frozen=True, kw_only=True)
class Splits:
    train: Frames
    valid: Frames
    tests: dict[str, Frames]
    isolated: Frames  # lone atoms, which set reference energies
    unlabelled: Frames
    split: dict[str, Any]  # for split.json: which frames of which file are in which set

    def named(self) -> dict[str, Frames]:
        tests = {name if name.startswith("test") else f"test {name}": frames for name, frames in self.tests.items()}
        return {"train": self.train, "valid": self.valid} | tests


def split_frames(frames: Frames, sources: list[Source], config: DataConfig) -> Splits:
    roles = [source.role for source in sources]
    if len(sources) == 1 and roles != ["train"]:  # the only file is the data, whatever its name
        roles = [None]
    origin = frames.column("source")
    role = np.array([{"valid": 1, "test": 2}.get(role or "", 0) for role in roles], np.int8)[origin]
    labelled = np.logical_or.reduce([frames.has(label.name) for label in LABELS])
    lone = frames.column("lone") & labelled & (role != 2)
    usable = labelled & ~lone

    train, valid = frames.select(usable & (role == 0)), frames.select(usable & (role == 1))
    test_sources = [index for index, role in enumerate(roles) if role == "test"]
    names = set_names([sources[index] for index in test_sources])
    tests = dict(zip(names, by_source(frames.select(usable), test_sources), strict=True))

    total = len(train)
    if not any(roles):
        train, tests["test"] = _hold_out(train, round(config.test_fraction * total), config)
    if "valid" not in roles:
        train, valid = _hold_out(train, round(config.valid_fraction * total), config)
    tests = {name: test for name, test in tests.items() if len(test)}
    isolated, unlabelled = frames.select(lone), frames.select(~labelled)
    record = {
        "seed": config.split_seed,
        "group_by": config.group_by,
        "train": _ranges(train),
        "valid": _ranges(valid),
        "tests": {name: _ranges(test) for name, test in tests.items()},
        "isolated_atoms": _ranges(isolated),
        "unlabelled": _ranges(unlabelled),
    }
    return Splits(train=train, valid=valid, tests=tests, isolated=isolated, unlabelled=unlabelled, split=record)


def by_source(frames: Frames, sources: list[int]) -> list[Frames]:
    """The frames of each of these sources; `frames` is in the cache's order."""
    origin = frames.column("source")
    starts, stops = np.searchsorted(origin, sources), np.searchsorted(origin, sources, side="right")
    return [Frames(frames.store, frames.rows[start:stop]) for start, stop in zip(starts, stops, strict=True)]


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


def _hold_out(frames: Frames, wanted: int, config: DataConfig) -> tuple[Frames, Frames]:
    """The rest, and about `wanted` frames in whole groups, drawn by a hash of the seed and each group's identity."""
    wanted = min(wanted, MAX_HELD_OUT, len(frames) - 1)
    if wanted <= 0:
        return frames, frames.select([])
    identities, group, sizes = np.unique(_group_identities(frames, config), return_inverse=True, return_counts=True)
    order = np.argsort(_scramble(identities ^ np.uint64(_digest(config.split_seed))), kind="stable")
    small = order[sizes[order] <= 2 * wanted]
    order = small if len(small) else order[[sizes[order].argmin()]]
    held = np.isin(group, order[: np.searchsorted(np.cumsum(sizes[order]), wanted) + 1])

    # The model can only learn elements that training sees, so a rare element's first group stays in training.
    composition = frames.composition()
    for element in set(frames.elements) - set(frames.select(~held).elements):
        carriers = composition[:, [element]].toarray().ravel() > 0
        if held[carriers].all():
            held &= group != group[carriers.argmax()]
    return frames.select(~held), frames.select(held)


def _group_identities(frames: Frames, config: DataConfig) -> np.ndarray:
    if config.group_by is None:  # copies of one structure stay together
        return frames.column("geometry_hash")
    if config.group_by == "file":
        return np.array([_digest(name) for name in frames.store.names], np.uint64)[frames.column("source")]
    identities = np.empty(len(frames), np.uint64)
    for index in range(len(frames)):
        info = frames.info(index)
        if config.group_by not in info:
            raise UserError(
                f"data.group_by={config.group_by}: {frames.origin(index)} has no such key; "
                f"choose among {', '.join(['file', *info])}"
            )
        identities[index] = _digest(info[config.group_by])
    return identities


def _digest(value: object) -> int:
    return int.from_bytes(hashlib.sha256(ascii(value).encode()).digest()[:8], "little")


def _scramble(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser. Unlike a NumPy generator's stream, it cannot change with a library's version."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
