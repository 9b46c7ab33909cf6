"""Write one cache from its sources."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlip.core.errors import TrainingError, UserError
from mlip.data.cache.convert import Conversion, FileSection, Tally
from mlip.data.cache.identity import files_of
from mlip.data.cache.store import StoreWriter
from mlip.data.cache.workers import convert_all
from mlip.readers.sources import Source
from mlip.system.owned_folder import OwnedFolder

SECTION_BYTES = 4 << 20  # a large file is shared among the workers in sections of this size


@contextlib.contextmanager
def new_draft(family: Path, owned: OwnedFolder) -> Iterator[Path]:
    """Yield a name to build under and rename at the end, so that a cache is always whole. Remove other drafts first."""
    for leftover in list(family.parent.glob(f"{family.name}.building-*")):
        # Renamed first: its builder may only have been suspended, and must not finish what is half removed.
        with contextlib.suppress(OSError):
            owned.publish(leftover, doomed := _draft_name(family))
            owned.remove(doomed)
    draft = _draft_name(family)
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _draft_name(family: Path) -> Path:
    return family.with_suffix(f".building-{uuid.uuid4().hex[:8]}")


def write_frames(sources: list[Source], conversion: Conversion, draft: Path) -> dict[str, Any]:
    """Write every file but the manifest, which is returned."""
    with StoreWriter(draft) as writer:
        totals = _fill(writer, sources, conversion, draft)
        for file in writer.streams.values():
            file.flush()
            os.fsync(file.fileno())
            conversion.progress()
    path = conversion.config.path
    return {
        "path": path and os.path.abspath(os.path.expanduser(path)),
        "cutoff": conversion.cutoff,
        "files": files_of(sources),
        "sources": [{"name": source.name} | vars(total) for source, total in zip(sources, totals, strict=True)],
        "bytes": {file.name: file.stat().st_size for file in draft.glob("*.bin")},
        "crcs": {f"{name}.bin": crc for name, crc in writer.crcs.items()},
    }


def _fill(writer: StoreWriter, sources: list[Source], conversion: Conversion, draft: Path) -> list[Tally]:
    """Convert every section, join them in order, and return what each source held."""
    totals = [Tally() for _ in sources]
    sections = []
    for index, source in enumerate(sources):
        sections += [(index, section) for section in _sections(source)]
        conversion.progress()
    parts = {draft / f"part-{number}": section for number, (_, section) in enumerate(sections)}
    with contextlib.closing(convert_all(parts, conversion)) as tallies:
        for (index, section), part, tally in zip(sections, parts, tallies, strict=True):
            total, name = totals[index], section.source.name
            if tally.error:
                kind = TrainingError if tally.is_out_of_memory else UserError
                raise kind(f"{name} frame {total.read + tally.read}: {tally.error}")
            writer.absorb(part, index, total.read, conversion.progress)
            total.extend(tally)
            if section.stop is None and not total.read:
                raise UserError(f"{name} frame 0: the file is empty or holds no frame; remove it")
    return totals


def _sections(source: Source) -> list[FileSection]:
    try:
        cuts = source.format.boundaries(source.path, SECTION_BYTES) if source.format.boundaries else []
    except OSError as error:
        raise UserError(f"{source.name} cannot be read: {error}") from error
    return [FileSection(source, start, stop) for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]
