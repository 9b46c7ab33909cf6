"""A source is where frames come from: a file, a folder that is one set of arrays, or a list in memory."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ase import Atoms

from mlip.config.schema import DataConfig
from mlip.core.errors import UserError
from mlip.readers.compression import COMPRESSIONS, READ_ERRORS
from mlip.readers.limits import uncompressed
from mlip.readers.raw import Format, RawFrame, Steps
from mlip.readers.sets.ase_files import read_atoms, without_labels

Structures = Iterable[Atoms] | Mapping[str, Iterable[Atoms]]  # frames in memory: one set, or several by name

_IN_MEMORY = Format("atoms", "a list of Atoms", lambda structures: map(read_atoms, structures))
# Valine and testosterone are molecules, not splits.
_LEADING_ROLE = re.compile(r"(train|val(?!in|e[nr]|yl|pr|ue)|test(?!ost))")
_INNER_ROLE = re.compile(r"(?<![a-z])(train|val|test)(?:ing|id|idation)?(?:set)?(?![a-z])")
_ROLES = {"train": "train", "val": "valid", "test": "test"}


@dataclass(frozen=True)
class Source:
    path: str  # empty for a list in memory
    name: str  # relative to the data folder, as messages show it
    format: Format
    structures: Sequence[Atoms] = ()
    companions: tuple[Path, ...] = ()  # see `Format`
    ignores_predictions: bool = False  # the results of mlip's own calculator are then no labels

    @property
    def role(self) -> str | None:
        """Return `train`, `valid` or `test` if the name says so. Its start counts first, then a word inside it."""
        parts = self.name.lower().split("/")
        matches = [*map(_LEADING_ROLE.match, parts), *map(_INNER_ROLE.search, reversed(parts))]
        return next((_ROLES[match[1]] for match in matches if match), None)

    def members(self) -> list[Path]:
        """Return the files whose change is a change of this source."""
        if self.format.marker:
            return sorted(file for pattern in self.format.members for file in Path(self.path).glob(pattern))
        return [Path(self.path), *self.companions] if self.path else []

    def read(self, config: DataConfig, start: int = 0, stop: int | None = None) -> Steps:
        """Yield all frames, or those between two of the format's boundaries."""
        plain = uncompressed if self.format.needs_plain_file else contextlib.nullcontext
        section = (start, stop) if self.format.boundaries else ()
        settings = {name: getattr(config, name) for name in self.format.settings}
        try:
            with plain(self.path) as path:
                for step in self.format.read(path or self.structures, *section, **settings):
                    if self.ignores_predictions and isinstance(step, RawFrame) and step.is_predicted:
                        step = without_labels(step)
                    yield step
        except (UserError, MemoryError):
            raise
        except (*READ_ERRORS, UnicodeError) as error:
            raise UserError(f"the file cannot be read ({error}); check that it is whole and readable") from error
        except Exception as error:  # a parser meets a damaged file with whatever its next line happens to raise
            cause = f"{self.format.name} ({type(error).__name__}: {error})"
            raise UserError(f"it cannot be read as {cause}; check that the file is whole") from error


def sources_in_memory(structures: Structures) -> list[Source]:
    """Return a source for each list, in name order, as files of those names would give."""
    sources = []
    for name, frames in structures.items() if isinstance(structures, Mapping) else [("frames", structures)]:
        if isinstance(frames, str) or not isinstance(frames, Iterable):
            raise UserError(f"{name} must be a list of ase.Atoms, not a {type(frames).__name__}")
        if frames := [frames] if isinstance(frames, Atoms) else list(frames):
            sources.append(Source("", str(name), _IN_MEMORY, frames))
    if not sources:
        raise UserError("there are no frames; give a path, a list of ase.Atoms, or a dict of such lists")
    return sorted(sources, key=lambda source: source.name)


def roles_of(sources: Sequence[Source]) -> list[str | None]:
    """Return each source's role. An only file is the data to split, whatever its name."""
    roles = [source.role for source in sources]
    return [None] if len(sources) == 1 and roles != ["train"] else roles


def set_names(sources: list[Source]) -> list[str]:
    """Return a name for each source as a set of its own: the stem, or more of the path where stems collide."""
    if not any(source.path for source in sources):
        return [source.name for source in sources]
    paths = [PurePosixPath(source.name) for source in sources]
    bare = [path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path for path in paths]
    bare = [path if s.format.marker else path.with_suffix("") for path, s in zip(bare, sources, strict=True)]
    names = [path.name for path in bare]
    for longer in (bare, paths):
        counts = Counter(names)
        names = [name if counts[name] == 1 else str(path) for name, path in zip(names, longer, strict=True)]
    return names
