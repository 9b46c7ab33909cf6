"""Find which files under a path are data, and in which format."""

import contextlib
import itertools
import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from mlip.config.schema import DataConfig
from mlip.core.errors import UserError
from mlip.core.text import printable
from mlip.readers.codes.vasp.pairs import repeated_files
from mlip.readers.compression import READ_ERRORS
from mlip.readers.discovery import recognition
from mlip.readers.discovery.copies import find_copies
from mlip.readers.discovery.recognition import NOT_DATA, PREDICTIONS, PassedOver, classify, format_of_folder
from mlip.readers.formats import FORMATS
from mlip.readers.raw import Format, RawFrame
from mlip.readers.sets import ase_files
from mlip.readers.sources import Source

Entry = tuple[Path, Format | PassedOver]


class NoData(UserError):
    """No file is in a format that has labels."""


def find_sources(
    path: str, only: Collection[str] = (), digests: Path | None = None
) -> tuple[list[Source], dict[str, PassedOver]]:
    """Return the data under `path` in name order, and the reason for each file that was passed over.

    With names in `only`, just those are read, even if they are copies or mlip's own predictions. `digests` is a folder
    in which `find_copies` may remember the files' digests.
    """
    root = Path(os.path.abspath(os.path.expanduser(path)))
    try:
        if not path or not root.exists():
            raise UserError(f"{path!r} does not exist; give --datadir a data file or a folder of them")
        entries = _entries(root, only)
        runs = {entry: found for entry, found in entries.values() if isinstance(found, Format)}
        companions = {entry: tuple(sorted(set(found.companions(entry)) - {entry})) for entry, found in runs.items()}
    except READ_ERRORS as error:
        raise UserError(f"{path} cannot be read: {error}") from error
    parts = {part: PassedOver(f"of the same run as {run.name}") for run, paths in companions.items() for part in paths}
    sources, passed_over = [], {}
    for name, (entry, found) in entries.items():
        if isinstance(found := parts.get(entry, found), PassedOver):
            passed_over[name] = found
        elif only and name not in only:
            passed_over[name] = PassedOver("not among the files that were asked for")
        else:
            sources.append(Source(str(entry), name, found, companions=companions[entry]))
    if not sources:
        # Predictions with no data beside them can only be meant as the data.
        own = [name for name, why in passed_over.items() if why.reason.startswith(PREDICTIONS)]
        if not only and (meant := [name for name in own if not _is_in_output_folder(root, name)]):
            return find_sources(path, only=meant)
        raise NoData(f"{path}: {_no_data(passed_over)}")
    copies = {} if only else find_copies(sources, digests)
    passed_over |= {name: PassedOver(f"the same as {kept}", is_copy=True) for name, kept in copies.items()}
    sources = [source for source in sources if source.name not in copies]
    if not all(map(_is_predicted, sources)):
        sources = [replace(source, ignores_predictions=True) for source in sources]
    return sorted(sources, key=lambda one: one.name), passed_over


def _is_predicted(source: Source) -> bool:
    """Tell by its first frames whether mlip's own calculator wrote it."""
    if source.format not in ase_files.FORMATS:
        return False
    with contextlib.suppress(UserError):  # its turn to be read will come
        steps = itertools.islice(source.read(DataConfig()), 1000)
        return all(isinstance(step, RawFrame) and step.is_predicted for step in steps)
    return False


def _entries(root: Path, only: Collection[str]) -> dict[str, Entry]:
    """Return each path and what it is, by the name that messages show."""
    if not root.is_dir():
        return {root.name: (root, classify(root, alone=True))}
    walk = _Walk(root, only)
    entries = walk.arrays(root, known) if (known := format_of_folder(root)) else walk.folder(root)
    repeated = repeated_files({path: found.name for path, found in entries if isinstance(found, Format)})
    entries = [(path, PassedOver(repeated[path]) if path in repeated else found) for path, found in entries]
    return {walk.name(path): (path, found) for path, found in _without_side_files(entries)}


@dataclass(frozen=True)
class _Walk:
    """A walk lists a folder and its subfolders, in which a running job may be making and removing files."""

    root: Path
    asked_for: Collection[str]  # the names of files to read even if they are predictions
    # For the real path of each folder that was entered, what to say if a link leads there again.
    entered: dict[Path, PassedOver] = field(default_factory=dict)

    def name(self, path: Path) -> str:
        return "/".join(path.parts[len(self.root.parts) :]) or path.name

    def folder(self, folder: Path) -> list[Entry]:
        real, again = folder.resolve(), f"the same folder as {self.name(folder)}"
        self.entered[real] = PassedOver(again)
        entries = self._all(folder.iterdir())
        self.entered[real] = PassedOver(again, is_copy=any(isinstance(found, Format) for _, found in entries))
        return entries

    def arrays(self, folder: Path, known: Format) -> list[Entry]:
        """List a folder that is one source. Other data in it is often the same frames, so it is named but not read."""
        entries: list[Entry] = [(folder, known)]
        members = [pattern.partition("/")[0] for pattern in known.members]
        inside = PassedOver(f"in a folder that {known.marker} marks as one set; move it out to have it read", True)
        # A walk of its own, so that a folder which is only looked at from here can still be read from elsewhere.
        beside = replace(self, entered=self.entered | {folder.resolve(): NOT_DATA})
        with contextlib.suppress(UserError):  # a broken link is no reason to refuse arrays that do not need it
            for path, found in beside._all(path for path in folder.iterdir() if not any(map(path.match, members))):
                if isinstance(found, Format) or found.may_be_frames:
                    entries.append((path, inside if isinstance(found, Format) else found))
        return entries

    def _all(self, paths: Iterable[Path]) -> list[Entry]:
        entries: list[Entry] = []
        for path in sorted(paths, key=lambda path: path.name):
            try:
                entries += self._one(path)
            except FileNotFoundError:  # removed since the folder was listed
                continue
            except READ_ERRORS as error:
                entries.append((path, recognition.unreadable(path, error)))
        return entries

    def _one(self, path: Path) -> list[Entry]:
        if path.name.startswith(".") or path.name == "__MACOSX":
            return [(path, PassedOver("hidden"))]
        if not path.is_dir():
            found = classify(path)
            return [(path, found if self.name(path) in self.asked_for else recognition.own_predictions(path) or found)]
        if again := self.entered.get(path.resolve()):
            return [(path, again)]
        if known := format_of_folder(path):
            return self.arrays(path, known)
        return self.folder(path)


def _without_side_files(entries: list[Entry]) -> Iterator[Entry]:
    """Yield the entries, with no doubt about the side files in or just below the folder of a DFT code's output."""
    runs = {path.parent for path, found in entries if isinstance(found, Format) and found.is_output}
    for path, found in entries:
        is_side_file = isinstance(found, PassedOver) and found.is_side_file and runs & {*path.parents[:3]}
        yield path, NOT_DATA if is_side_file else found


def _is_in_output_folder(root: Path, name: str) -> bool:
    """Return whether the file lies in a subfolder that a run or an evaluation wrote."""
    marks = (("config.yaml", "train.log"), ("metrics.json", "predictions.xyz"))
    folders = [root / parent for parent in Path(name).parents[:-1]]
    return any(all((folder / mark).exists() for mark in pair) for folder in folders for pair in marks)


def _no_data(passed_over: dict[str, PassedOver]) -> str:
    likeliest = sorted(passed_over.items(), key=lambda item: not item[1].may_be_frames)[:10]
    names = [f"{name} ({why.reason})" if why.may_be_frames else name for name, why in likeliest]
    seen = f" among {printable(', '.join(names))}" if names else " (it is empty)"
    return f"no data file found{seen}. The formats read are {', '.join(known.title for known in FORMATS)}"
