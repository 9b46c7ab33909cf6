"""Which files under a path are data, and in which format."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from mlip.data.readers.compression import COMPRESSIONS, READ_ERRORS, open_bytes
from mlip.data.readers.formats import FORMATS, Format
from mlip.data.readers.sources import Source
from mlip.errors import UserError


def find_sources(path: str) -> tuple[list[Source], dict[str, str]]:
    """The data under `path` in name order, and the reason for each file that was passed over."""
    root = Path(os.path.abspath(os.path.expanduser(path)))
    if not path or not root.exists():
        raise UserError(f"{path!r} does not exist; give --datadir a data file or a folder of them")
    sources, passed_over = [], {}
    single = not root.is_dir() or _format_of_folder(root)
    try:
        for entry, found in [(root, _classify(root, alone=True))] if single else _walk(root, set()):
            name = entry.name if single else entry.relative_to(root).as_posix()
            if isinstance(found, Format):
                sources.append(Source(str(entry), name, found))
            else:
                passed_over[name] = found
    except READ_ERRORS as error:
        raise UserError(f"{path} cannot be read: {error}") from error
    if not sources:
        seen = f" among {', '.join(list(passed_over)[:10])}" if passed_over else " (it is empty)"
        titles = ", ".join(known.title for known in FORMATS)
        raise UserError(f"{path}: no data file found{seen}. The formats read are {titles}")
    return sorted(sources, key=lambda source: source.name), passed_over


def _walk(folder: Path, visited: set[Path]) -> Iterator[tuple[Path, Format | str]]:
    visited.add(folder.resolve())
    entries = []
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith(".") or entry.name == "__MACOSX":
            yield entry, "hidden"
        elif not entry.is_dir() or _format_of_folder(entry):
            entries.append((entry, _classify(entry)))
        elif entry.resolve() in visited:
            yield entry, "a link to a folder that is already read"
        elif _is_output(entry):
            yield entry, "the output of a run"
        else:
            yield from _walk(entry, visited)
    kinds = {entry: found.name for entry, found in entries if isinstance(found, Format)}
    runs = {_vasp_run(entry) for entry, kind in kinds.items() if kind == "vasprun"}
    for entry, found in entries:
        is_repeated = kinds.get(entry) == "outcar" and _vasp_run(entry) in runs
        yield entry, "the same run as the vasprun.xml beside it" if is_repeated else found


def _classify(path: Path, alone: bool = False) -> Format | str:
    """A file's format, or the reason to pass it over. `alone`: the user named this very file."""
    try:
        found = _format_of_folder(path) or _format_of_file(path)
    except READ_ERRORS:
        return "not readable"
    if found is None:
        return "not a data format"
    return found if alone else found.objection(path) or found


def _format_of_folder(path: Path) -> Format | None:
    return next((known for known in FORMATS if known.marker and (path / known.marker).is_file()), None)


def _format_of_file(path: Path) -> Format | None:
    named = PurePosixPath(path.name.lower())
    name = named.stem if named.suffix in COMPRESSIONS else named.name
    for known in FORMATS:
        if re.fullmatch(known.names, name, re.DOTALL):
            if not path.is_file():
                raise UserError(f"{path} is a broken link or not a regular file; mend or remove it")
            return known
    if not path.is_file():
        return None
    with open_bytes(path) as file:
        head = file.read(8192)
    for known in FORMATS:
        if known.content and re.search(known.content[0], name) and re.search(known.content[1], head):
            return known
    return None


def _vasp_run(path: Path) -> str:
    return re.sub(r"outcar|vasprun|\.xml|\.gz$|\.bz2$|\.xz$|\.", "", path.name.lower())


def _is_output(folder: Path) -> bool:
    """Whether this package wrote the folder: its predictions must not come back as training data."""
    marks = (("config.yaml", "train.log"), ("metrics.json", "predictions.xyz"))
    return any(all((folder / name).exists() for name in names) for names in marks)
