"""One pass over one section of a source: read, label, check, find neighbours, summarise, write."""

import dataclasses
import errno
import hashlib
import json
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from ase.data import chemical_symbols, covalent_radii

from mlip.config.schema import DataConfig
from mlip.data.cache.store import IN_CONTENT_HASH, StoreWriter
from mlip.data.neighbors import periodic_volume, search_pairs
from mlip.data.readers.fixed import fixed_directions
from mlip.data.readers.labels import LENGTH_UNITS, Labels, head_name, is_label_key, read_labels, unit_names
from mlip.data.readers.raw import NoFrame, RawFrame, UnfinishedStep
from mlip.data.readers.sources import Source
from mlip.data.slots import most_neighbors
from mlip.errors import UserError
from mlip.quantities import FORMS, QUANTITIES

SAME_SPOT = 0.01  # Å
MAX_SHIFT = np.iinfo(np.int16).max  # cells between two unwrapped neighbours
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_HASHED_APART = [name for name in QUANTITIES if name not in IN_CONTENT_HASH]


@dataclass(frozen=True)
class Conversion:
    """What all sections of a build share."""

    config: DataConfig
    cutoff: float
    patience: float  # seconds to wait for a process that makes no progress
    progress: Callable[[], None] = lambda: None  # to be called often while the build gets on


@dataclass(frozen=True)
class Section:
    source: Source
    start: int = 0  # a byte range, for a large file of a format that has boundaries
    stop: int | None = None

    @property
    def size(self) -> int:
        return (self.stop or sum(path.stat().st_size for path in self.source.members())) - self.start


@dataclass
class Tally:
    """What a section, or a whole source, held. Frame numbers count from its start."""

    read: int = 0
    skipped: int = 0
    examples: list[tuple[int, str]] = field(default_factory=list)  # the first skipped frames, and why
    unused: Counter[str] = field(default_factory=Counter)  # steps that are sound and no frames, by reason
    used: Counter[str] = field(default_factory=Counter)  # "label=key" or "energy_unit=eV": frames
    present: list[str] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)  # quantity: frames; see `Labels`
    unusable: dict[str, tuple[int, str]] = field(default_factory=dict)  # quantity: the first such frame, and why
    error: str = ""  # at frame `read`
    is_out_of_memory: bool = False  # which is no mistake of the user's

    def fail(self, error: UserError | MemoryError) -> None:
        cause = error.__cause__  # a source reports whatever its reader raises as a fault of the file
        if isinstance(error, MemoryError) or isinstance(cause, MemoryError):
            self.is_out_of_memory = True
            self.error = (
                "memory ran out while it was read into the cache; give the job more memory, lower the cutoff, "
                "or remove the frame"
            )
        elif isinstance(cause, OSError) and cause.errno in NO_ROOM:
            self.error = f"the file cannot be unpacked in {tempfile.gettempdir()}: {no_room(cause, 'TMPDIR')}"
        else:
            self.error = str(error)

    def skip(self, reason: UserError) -> None:
        self.extend(Tally(read=1, skipped=1, examples=[(0, str(reason))]))

    def leave_out(self, step: RawFrame | NoFrame) -> None:
        keep = "data.keep_unconverged=true keeps such steps"
        self.unused[step.reason if isinstance(step, NoFrame) else f"{step.unconverged}; {keep}"] += 1
        self.read += 1

    def extend(self, later: "Tally") -> None:
        self.examples = [*self.examples, *((self.read + frame, why) for frame, why in later.examples)][:5]
        self.unusable = {name: (self.read + n, why) for name, (n, why) in later.unusable.items()} | self.unusable
        self.left_out += later.left_out
        self.unused += later.unused
        self.read, self.skipped = self.read + later.read, self.skipped + later.skipped
        self.used, self.present = self.used + later.used, sorted({*self.present, *later.present})


def no_room(error: OSError, setting: str) -> str:
    """Cause and mend for an error in NO_ROOM. `setting` is what moves the folder."""
    if error.errno == errno.EFBIG:
        return f"a file is beyond the file-size limit ({error.strerror}); raise `ulimit -f`, or move it with {setting}"
    return f"the disk is full ({error.strerror}); make room, or set {setting} to a folder with room"


def convert(section: Section, conversion: Conversion, folder: Path) -> Tally:
    config, tally = conversion.config, Tally()
    present: set[str] = set()
    previous = None
    with StoreWriter(folder) as writer:
        try:
            for frame in section.source.read(config, section.start, section.stop):
                conversion.progress()
                if isinstance(frame, NoFrame) or (frame.unconverged and not config.keep_unconverged):
                    tally.leave_out(frame)
                    previous = None
                    continue
                units = frame.units if section.source.format.has_own_units else unit_names(frame, config)
                if (scale := LENGTH_UNITS[units[1]]) != 1:
                    frame = dataclasses.replace(frame, positions=frame.positions * scale, cell=frame.cell * scale)
                volume = periodic_volume(frame.cell, frame.pbc)
                labels = read_labels(frame, config, units, volume)
                present.update(frame.info, frame.arrays)
                try:
                    row, arrays = _tabulate(frame, labels, conversion.cutoff, config.head_by)
                except UserError as error:
                    if not config.skip_invalid:
                        raise UserError(f"{error}; mend or remove the frame, or set data.skip_invalid=true") from None
                    tally.skip(error)
                    previous = None
                    continue
                work = _work(previous, (frame, labels))
                writer.add(row | {"source": 0, "frame": tally.read, "volume": volume, "work": work}, arrays)
                for label, key in (*labels.keys, ("energy_unit", units[0]), ("length_unit", units[1])):
                    tally.used[f"{label}={key}"] += 1
                tally.left_out.update(labels.left_out)
                for name, why in labels.unusable.items():
                    tally.unusable.setdefault(name, (tally.read, why))
                tally.read += 1
                previous = frame, labels
        except UnfinishedStep as error:
            if config.skip_invalid:
                tally.skip(error)
            else:
                tally.error = f"{error}; set data.skip_invalid=true to use the steps before it"
        except (UserError, MemoryError) as error:
            tally.fail(error)
    tally.present = sorted(present)
    return tally


def _tabulate(
    frame: RawFrame, labels: Labels, cutoff: float, head_by: str
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The frame's table row and flat arrays; a UserError if it cannot be trained on."""
    numbers, positions = frame.numbers.astype(np.int64), frame.positions
    if len(numbers) == 0 or numbers.min() < 1 or numbers.max() >= len(chemical_symbols):
        raise UserError("the frame has no atoms, or one that is not a chemical element")
    values = _all_values(labels, len(numbers))
    forces = values["forces"]

    pairs, shifts, distances = search_pairs(frame.positions, frame.cell, frame.pbc, cutoff)
    shortest, ratio, push = np.inf, np.inf, 0.0
    if len(pairs):
        closest = distances.argmin()
        (first, second), shortest = pairs[closest].tolist(), distances[closest]
        if shortest < SAME_SPOT:
            raise UserError(f"atoms {min(first, second)} and {max(first, second)} coincide ({shortest:.2g} Å apart)")
        if np.abs(shifts).max() > MAX_SHIFT:
            raise UserError(f"two neighbours are unwrapped beyond the limit of {MAX_SHIFT:,} cells apart")
        ratio = shortest / (covalent_radii[numbers[first]] + covalent_radii[numbers[second]])
        vector = positions[second] - positions[first] + shifts[closest] @ frame.cell
        push = (forces[second] - forces[first]) @ vector / shortest

    info = _scalar_info(frame, labels)
    called_isolated = str(info.get("config_type", "")).lower().replace("_", "") == "isolatedatom"
    # Rounded, to match a frame that two files print with different digits; adding zero turns -0.0 into 0.0.
    rounded = np.concatenate([positions, frame.cell * frame.pbc[:, None]]).round(4) + 0.0
    has = {name: name in labels.values for name in QUANTITIES}
    scalars = np.array([values["energy"], labels.weight, *(has[name] for name in IN_CONTENT_HASH), *frame.pbc])
    fixed = fixed_directions(frame) & has["forces"]
    row = {
        **_force_summary(forces, fixed),
        **{f"has_{name}": has[name] for name in QUANTITIES},
        **{f"{name}_hash": _hash(np.asarray(values[name])) if has[name] else 0 for name in _HASHED_APART},
        "geometry_hash": _hash(numbers, rounded),
        "content_hash": _hash(numbers, positions, frame.cell, forces, values["stress"], scalars),
        "type_hash": _hash(np.array(f"type {info['config_type']}")) if "config_type" in info else 0,
        "head_hash": _hash(np.array(head)) if (head := head_name(info, head_by)) else 0,
        "charges_sum": values["charges"].sum() if has["charges"] else 0.0,
        "cell": frame.cell,
        "pbc": frame.pbc,
        "weight": labels.weight,
        "most_neighbors": most_neighbors(pairs),
        "shortest": shortest,
        "shortest_ratio": ratio,
        "push": push,
        "lone": len(numbers) == 1 and (called_isolated or not frame.pbc.any()),
    }
    counts = np.bincount(numbers)
    elements = counts.nonzero()[0]
    arrays = {
        "numbers": numbers,
        "positions": positions,
        "fixed": fixed.any(axis=1),
        "pairs": pairs,
        "shifts": shifts,
        "composition": np.array([elements, counts[elements]]).T,
        "info": np.frombuffer(json.dumps(info).encode(), np.uint8),
    }
    return row | values, arrays | values  # the store knows which of the two a quantity goes in


def _force_summary(forces: np.ndarray, fixed: np.ndarray) -> dict[str, Any]:
    """From `forces` and the `fixed` directions, both [atoms, 3]."""
    squares, largest = np.vdot(forces, forces), np.abs(forces).max()
    row = {"force_squares": squares, "force_max": largest, "free_force_squares": squares, "free_force_max": largest}
    if not fixed.any():
        return row | {"fixed_atoms": 0, "fixed_hash": 0, "zeroed": False}
    is_fixed = fixed.any(axis=1)
    free, is_zero = forces[~is_fixed], ~(forces * fixed)[is_fixed].any(axis=1)
    return row | {
        "fixed_atoms": is_fixed.sum(),
        "fixed_hash": _hash(np.flatnonzero(is_fixed)),
        # Symmetry makes true zeros too: on a few atoms, or on all of a perfect crystal.
        "zeroed": largest > 0 and is_zero.mean() > 0.5,
        "free_force_squares": np.vdot(free, free),
        "free_force_max": np.abs(free).max(initial=0),
    }


def _all_values(labels: Labels, atoms: int) -> dict[str, Any]:
    """Of every quantity, with the default for those that the frame lacks."""
    values = {}
    for name, quantity in QUANTITIES.items():
        if (value := labels.values.get(name)) is None:
            shape = (atoms, *quantity.shape) if quantity.per_atom else quantity.shape
            value = np.zeros(shape) if shape else quantity.default
        elif quantity.per_atom and len(value) != atoms:
            raise UserError(f"there are {len(value)} {name} for {atoms} atoms")
        elif not np.isfinite(value).all():
            bad = np.unique(np.nonzero(~np.isfinite(value))[0])[:5] if quantity.per_atom else ()
            place = f" on atom {', '.join(map(str, bad))}" if len(bad) else ""
            raise UserError(f"the {quantity.noun}{place} is NaN or inf")
        values[name] = value
    return values


def _scalar_info(frame: RawFrame, labels: Labels) -> dict[str, Any]:
    used = {key for form, key in labels.keys if FORMS[form].is_label}  # a run may be grouped by an input
    info = {key: value.item() if isinstance(value, np.generic) else value for key, value in frame.info.items()}
    return {k: v for k, v in info.items() if isinstance(v, str | int | float) and k not in used and not is_label_key(k)}


def _work(before: tuple[RawFrame, Labels] | None, after: tuple[RawFrame, Labels]) -> float:
    """The energy change by the trapezoid rule, where two frames are near enough for it to hold."""
    if before is None:
        return np.nan
    (old, old_labels), (new, new_labels) = before, after
    old_forces, new_forces = old_labels.values.get("forces"), new_labels.values.get("forces")
    if old_forces is None or new_forces is None or not np.array_equal(old.numbers, new.numbers):
        return np.nan
    step = new.positions - old.positions
    if np.abs(step).max() > 0.5 or (old.cell != new.cell).any():
        return np.nan
    return -0.5 * float(np.vdot(old_forces + new_forces, step))


def _hash(*arrays: np.ndarray) -> int:
    return int.from_bytes(hashlib.sha256(b"".join(array.tobytes() for array in arrays)).digest()[:8], "little")
