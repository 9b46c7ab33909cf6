"""Finding the cache of some data, or building it exactly once however many processes ask."""

import contextlib
import hashlib
import json
import logging
import os
import shutil
import tempfile
import uuid
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mlip.config.schema import DataConfig
from mlip.data.cache.convert import Section, Tally
from mlip.data.cache.store import VERSION, Store, StoreWriter
from mlip.data.cache.workers import convert_all
from mlip.data.readers.sources import Source
from mlip.errors import UserError
from mlip.quantities import FORMS, QUANTITIES

logger = logging.getLogger(__name__)

SECTION_BYTES = 4 << 20  # a large file is shared among the workers in sections of this size
PATIENCE = 600.0  # seconds to wait for another process's build that makes no progress

_SETTINGS = (*(f"{form}_key" for form in FORMS), "energy_unit", "length_unit", "skip_invalid")


def cache_root(config: DataConfig) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "mlip"
    return Path(config.cache_dir or os.environ.get("MLIP_CACHE_DIR") or home).expanduser().absolute()


def open_cache(sources: list[Source], config: DataConfig, cutoff: float, patience: float = PATIENCE) -> Store:
    if not sources[0].path:
        return _temporary_store(sources, config, cutoff)
    folder = cache_root(config) / _cache_name(sources, config, cutoff)
    if store := _open_finished(folder):
        return store
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        failure = folder.with_suffix(".failed")
        earlier_failure = _text_of(failure)
        with _locked(folder.with_suffix(".lock")):
            if store := _open_finished(folder):
                return store
            # Ranks that waited for a build that failed report its error instead of each repeating it.
            if (text := _text_of(failure)) and text != earlier_failure:
                raise UserError(json.loads(text)["message"])
            try:
                _build(sources, config, cutoff, folder)
            except UserError as error:
                failure.write_text(json.dumps({"attempt": uuid.uuid4().hex, "message": str(error)}))
                raise
            return Store(folder)
    except OSError as error:
        raise UserError(
            f"the cache cannot be written in {folder.parent} ({error}); "
            "set data.cache_dir or MLIP_CACHE_DIR to a writable folder with room"
        ) from error


def _temporary_store(sources: list[Source], config: DataConfig, cutoff: float) -> Store:
    """For frames in memory, which no later job could ask for. The mapped files outlive their names."""
    with tempfile.TemporaryDirectory(prefix="mlip-", ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch, _cache_name(sources, config, cutoff))
        _build(sources, config, cutoff, folder)
        return Store(folder)


def _cache_name(sources: list[Source], config: DataConfig, cutoff: float) -> str:
    # ctime too, because `cp -p` and `rsync -t` can change a file and keep its size and mtime.
    files = [
        (source.name, str(path.resolve()), (stat := path.stat()).st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        for source in sources
        for path in source.members()
    ]
    key = json.dumps([files, float(cutoff), [getattr(config, name) for name in _SETTINGS], repr(QUANTITIES)])
    return f"v{VERSION}-{hashlib.sha256(key.encode()).hexdigest()[:24]}"


def _open_finished(folder: Path) -> Store | None:
    try:
        return Store(folder)
    except (OSError, ValueError):  # absent, or partly purged from a scratch disk
        return None


def _text_of(path: Path) -> str:
    return path.read_text() if path.exists() else ""


def _locked(path: Path) -> contextlib.AbstractContextManager[Any]:
    try:
        return FileLock(path).acquire(timeout=5)
    except Timeout:
        logger.info("Waiting for another process to build the cache %s", path.with_suffix(""))
        return FileLock(path).acquire(poll_interval=0.5)


def _build(sources: list[Source], config: DataConfig, cutoff: float, folder: Path) -> None:
    """Write under another name and rename at the end, so that a folder with the cache's name is always whole."""
    for leftover in [folder, *folder.parent.glob(f"{folder.name}.building-*")]:
        shutil.rmtree(leftover, ignore_errors=True)
    draft = folder.with_suffix(f".building-{uuid.uuid4().hex[:8]}")
    try:
        with StoreWriter(draft) as writer:
            totals = _fill(writer, sources, config, cutoff, draft)
            for file in writer.files.values():
                file.flush()
                os.fsync(file.fileno())
        if _cache_name(sources, config, cutoff) != folder.name:
            raise UserError(f"{config.path} changed while it was read; start again once it is fully written")
        sizes = {path.name: path.stat().st_size for path in draft.iterdir()}
        records = [{"name": source.name} | vars(total) for source, total in zip(sources, totals, strict=True)]
        manifest = {"path": config.path, "cutoff": cutoff, "sources": records, "bytes": sizes}
        (draft / "manifest.json").write_text(json.dumps(manifest))
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _fill(writer: StoreWriter, sources: list[Source], config: DataConfig, cutoff: float, draft: Path) -> list[Tally]:
    """Convert every section, and join them in order. Returns what each source held."""
    totals = [Tally() for _ in sources]
    sections = [(index, section) for index, source in enumerate(sources) for section in _sections(source)]
    parts = {draft / f"part-{number}": section for number, (_, section) in enumerate(sections)}
    with contextlib.closing(convert_all(parts, config, cutoff)) as tallies:
        for (index, section), part, tally in zip(sections, parts, tallies, strict=True):
            total, name = totals[index], section.source.name
            if tally.error:
                raise UserError(f"{name} frame {total.read + tally.read}: {tally.error}")
            writer.absorb(part, index, total.read)
            total.extend(tally)
            if section.stop is None and not total.read:
                raise UserError(f"{name} frame 0: the file is empty or holds no frame; remove it")
    return totals


def _sections(source: Source) -> list[Section]:
    try:
        cuts = source.format.boundaries(source.path, SECTION_BYTES) if source.format.boundaries else []
    except OSError as error:
        raise UserError(f"{source.name} cannot be read: {error}") from error
    return [Section(source, start, stop) for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]
