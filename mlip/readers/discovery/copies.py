"""Find the sources that are there more than once: as links, copies or compressed copies."""

import contextlib
import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path

from mlip.core.errors import UserError
from mlip.readers.compression import COMPRESSIONS, READ_ERRORS, open_bytes
from mlip.readers.limits import open_limited
from mlip.readers.sources import Source
from mlip.system.atomic import write_atomically

FIRST_BLOCK = 4096  # bytes

Group = list[Source]


def find_copies(sources: list[Source], digests: Path | None = None) -> dict[str, str]:
    """Map the name of each source that repeats another to the name of the one to keep.

    Sources whose names put them in different sets are never copies: the user asked for both sets.
    `digests` is a folder in which to remember what took a whole file to find out.
    """
    groups = _split([sources], lambda source: (source.format.name, source.role or "train"))
    # The cheapest test is first. Sizes come twice, since the first block may part plain files from compressed ones.
    groups = _by_size(_split(_by_size(groups), _first_block))
    if not groups:
        return {}
    known = _Digests(digests, sources)
    copies: dict[str, str] = {}
    for group in groups:
        is_one_file = _split([group], _identity) == [group]
        for same in [group] if is_one_file else _split([group], known.of):
            kept = min(same, key=_preference)
            copies |= {source.name: kept.name for source in same if source is not kept}
    known.save()
    return copies


def _split(groups: Iterable[Group], key: Callable[[Source], Hashable]) -> list[Group]:
    """Split the groups by `key`, and return the parts that have more than one member."""
    parts = defaultdict(list)
    for number, group in enumerate(groups):
        for source in group:
            with contextlib.suppress(*READ_ERRORS, UserError):  # its reader will say what is wrong with it
                parts[number, key(source)].append(source)
    return [part for part in parts.values() if len(part) > 1]


def _by_size(groups: list[Group]) -> list[Group]:
    """Split the groups by size, except those with a compressed file, which can be a copy of a file of any size."""
    packed = [group for group in groups if any(map(_is_packed, group))]
    return packed + _split((group for group in groups if not any(map(_is_packed, group))), _size)


def _preference(source: Source) -> tuple[bool, bool, bool, int, str]:
    """Rank copies: first a name such as train.xyz, since it decides the split, and then the real, plain file."""
    return source.role is None, _is_packed(source), os.path.islink(source.path), len(source.name), source.name


def _is_packed(source: Source) -> bool:
    return source.name.lower().endswith(tuple(COMPRESSIONS))


def _identity(source: Source) -> tuple[int, int]:
    status = os.stat(source.path)
    return status.st_dev, status.st_ino


def _files(source: Source) -> list[str]:
    """Return the source's paths as strings, since making a `Path` of each is slow on a large folder."""
    return list(map(str, source.members())) if source.format.marker or source.companions else [source.path]


def _size(source: Source) -> int:
    return sum(map(os.path.getsize, _files(source)))


def _first_block(source: Source) -> bytes:
    digest = hashlib.sha256()
    for path in _files(source):
        with open_bytes(path) as file:
            digest.update(file.read(FIRST_BLOCK))
    return digest.digest()


class _Digests:
    """The digests of whole sources are kept on disk, so that only the first start reads a large copy to its end."""

    def __init__(self, folder: Path | None, sources: list[Source]) -> None:
        data_folder = os.fsencode(sources[0].path.removesuffix(sources[0].name))
        self.path = folder and folder / f"{hashlib.sha256(data_folder).hexdigest()[:24]}.json"
        self.earlier: dict[str, str] = {}
        self.used: dict[str, str] = {}
        with contextlib.suppress(OSError, ValueError, TypeError):
            self.earlier = dict(json.loads(self.path.read_text())) if self.path else {}

    def of(self, source: Source) -> str:
        states = [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in map(os.stat, source.members())]
        key = hashlib.sha256(json.dumps([source.name, states]).encode()).hexdigest()
        self.used[key] = self.earlier.get(key) or _digest(source)
        return self.used[key]

    def save(self) -> None:
        if self.path and self.used != self.earlier:
            with contextlib.suppress(OSError):  # the next start is only slower
                self.path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(self.path, json.dumps(self.used))


def _digest(source: Source) -> str:
    digest = hashlib.sha256()
    for path in source.members():
        if source.format.marker:
            digest.update(os.fsencode(path.relative_to(source.path)))
        with open_limited(path) as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()
