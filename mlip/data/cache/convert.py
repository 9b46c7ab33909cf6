"""Convert one section of a source in one pass: read, label, check, find neighbours, summarise and write."""

import dataclasses
import errno
import functools
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from mlip.config.schema import DataConfig
from mlip.core.errors import UserError
from mlip.data.cache.rows import tabulate, work_between
from mlip.data.cache.store import StoreWriter
from mlip.graph.neighbors import periodic_volume
from mlip.readers.conventions import convention_of
from mlip.readers.labels import Labels, config_type_of, read_labels
from mlip.readers.raw import NoFrame, RawFrame, UnfinishedStep
from mlip.readers.sources import Source
from mlip.readers.units import LENGTH_UNITS, Units, units_of

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(frozen=True)
class Conversion:
    """A conversion holds the settings that all sections of a build share."""

    config: DataConfig
    cutoff: float
    stall_timeout: float  # seconds to wait for a process that makes no progress
    progress: Callable[[], None] = lambda: None  # to be called often while the build gets on


@dataclass(frozen=True)
class FileSection:
    source: Source
    start: int = 0  # a byte range, for a large file of a format that has boundaries
    stop: int | None = None

    @property
    def size(self) -> int:
        return (self.stop or sum(path.stat().st_size for path in self.source.members())) - self.start


@dataclass
class Tally:
    """A tally counts what a section, or a whole source, held. Frame numbers count from its start."""

    read: int = 0
    skipped: int = 0
    examples: list[tuple[int, str]] = field(default_factory=list)  # the first skipped frames, and why
    unused: Counter[str] = field(default_factory=Counter)  # steps that are sound and no frames, by reason
    used: Counter[str] = field(default_factory=Counter)  # "label=key" or "energy_unit=eV": frames
    conventions: Counter[str] = field(default_factory=Counter)  # keys that gave a unit or a weight: frames
    doubts: Counter[str] = field(default_factory=Counter)  # about a unit, or a label that was lost: frames
    contradictions: Counter[str] = field(default_factory=Counter)  # see `Units`: frames
    usual_units: list[str] = field(default_factory=list)  # of energy and length, where no setting names one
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

    def count(self, frame: RawFrame, labels: Labels, units: Units) -> None:
        """Count a frame that was written."""
        for label, key in (*labels.keys, ("energy_unit", units.energy), ("length_unit", units.length)):
            self.used[f"{label}={key}"] += 1
        self.left_out.update(labels.left_out)
        self.conventions.update((*units.from_header, *labels.weight_keys))
        self.doubts.update(filter(None, (*units.doubts, frame.lost)))
        self.contradictions.update(units.contradictions)
        self.usual_units = self.usual_units or list(units.usual)
        for name, why in labels.unusable.items():
            self.unusable.setdefault(name, (self.read, why))
        self.read += 1

    def skip(self, reason: UserError) -> None:
        self.extend(Tally(read=1, skipped=1, examples=[(0, str(reason))]))

    def leave_out(self, step: RawFrame | NoFrame) -> None:
        keep = "data.keep_unconverged=true keeps such steps"
        self.unused[step.reason if isinstance(step, NoFrame) else f"{step.unconverged}; {keep}"] += 1
        self.read += 1

    def extend(self, later: "Tally") -> None:
        self.examples = [*self.examples, *((self.read + frame, why) for frame, why in later.examples)][:5]
        self.unusable = {name: (self.read + n, why) for name, (n, why) in later.unusable.items()} | self.unusable
        for name in ("used", "unused", "left_out", "conventions", "doubts", "contradictions"):
            getattr(self, name).update(getattr(later, name))
        self.read, self.skipped = self.read + later.read, self.skipped + later.skipped
        self.usual_units = self.usual_units or later.usual_units
        self.present = sorted({*self.present, *later.present})


def no_room(error: OSError, setting: str) -> str:
    """Return the cause of an error in NO_ROOM, and a hint. `setting` is what moves the folder."""
    if error.errno == errno.EFBIG:
        return f"a file is beyond the file-size limit ({error.strerror}); raise `ulimit -f`, or move it with {setting}"
    return f"the disk is full ({error.strerror}); make room, or set {setting} to a folder with room"


def convert(section: FileSection, conversion: Conversion, folder: Path) -> Tally:
    config, tally = conversion.config, Tally()
    present: set[str] = set()
    previous = None
    convention_for = functools.lru_cache(256)(functools.partial(convention_of, config, section.source))
    with StoreWriter(folder) as writer:
        try:
            for frame in section.source.read(config, section.start, section.stop):
                conversion.progress()
                before, previous = previous, None
                if isinstance(frame, NoFrame) or (frame.unconverged and not config.keep_unconverged):
                    tally.leave_out(frame)
                    continue
                convention = convention_for(config_type_of(frame.info))
                units = Units(*frame.units) if section.source.format.is_output else units_of(frame, config, convention)
                if (scale := LENGTH_UNITS[units.length]) != 1:
                    frame = dataclasses.replace(frame, positions=frame.positions * scale, cell=frame.cell * scale)
                volume = periodic_volume(frame.cell, frame.pbc)
                labels = read_labels(frame, config, units, volume)
                present.update(frame.info, frame.arrays)
                try:
                    row, arrays = tabulate(frame, labels, conversion.cutoff, config.head_by)
                except UserError as error:
                    if not config.skip_invalid:
                        raise UserError(f"{error}; mend or remove the frame, or set data.skip_invalid=true") from None
                    tally.skip(error)
                    continue
                previous = frame, labels
                work = work_between(before, previous)
                writer.add(row | {"source": 0, "frame": tally.read, "volume": volume, "work": work}, arrays)
                tally.count(frame, labels, units)
        except UnfinishedStep as error:
            if config.skip_invalid:
                tally.skip(error)
            else:
                tally.error = f"{error}; set data.skip_invalid=true to use the steps before it"
        except (UserError, MemoryError) as error:
            tally.fail(error)
    tally.present = sorted(present)
    return tally
