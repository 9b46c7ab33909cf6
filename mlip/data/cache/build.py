"""Find the cache of some data, or build it exactly once however many processes ask."""

import contextlib
import dataclasses
import errno
import itertools
import json
import logging
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from mlip.config.schema import DataConfig
from mlip.core.errors import TrainingError, UserError
from mlip.data.cache.convert import NO_ROOM, Conversion, no_room
from mlip.data.cache.draft import new_draft, write_frames
from mlip.data.cache.identity import Checksums, Stamps, family_of, files_of, folder_of, stamp
from mlip.data.cache.integrity import Damaged, write_manifest
from mlip.data.cache.store import Store
from mlip.readers.sources import Source
from mlip.system.liveness import POLL_SECONDS, Pulse, Silence, process_in, read_note
from mlip.system.owned_folder import OwnedFolder, OwnershipLost

log = logging.getLogger(__name__)

STALL_TIMEOUT = 600.0  # seconds to wait for a build that makes no progress


def open_cache(sources: list[Source], config: DataConfig, cutoff: float, stall_timeout: float = STALL_TIMEOUT) -> Store:
    """Return the cache of these sources, built if need be. A build may make no progress for `stall_timeout` seconds."""
    if not sources[0].path:
        return _temporary_store(sources, Conversion(config, cutoff, stall_timeout))
    family = family_of(sources, config, cutoff)
    with _explained(family.parent, "data.cache_dir or MLIP_CACHE_DIR"):
        try:
            return _open_in_turn(sources, Conversion(config, cutoff, stall_timeout), family)
        except OSError:
            # In a folder that cannot be written, each process finds out for itself that a touched file is the same.
            if store := _open_whole(folder_of(family, Checksums(family).of(_stamps(sources)))):
                return store
            raise


def _temporary_store(sources: list[Source], conversion: Conversion) -> Store:
    """Return a store for frames in memory, which no later job could ask for. Its mapped files outlive their names."""
    with (
        _explained(Path(tempfile.gettempdir()), "TMPDIR"),
        tempfile.TemporaryDirectory(prefix="mlip-", ignore_cleanup_errors=True) as scratch,
    ):
        folder = Path(scratch, "frames")
        write_manifest(folder, write_frames(sources, conversion, folder))
        return Store(folder)


def _open_in_turn(sources: list[Source], conversion: Conversion, family: Path) -> Store:
    """Wait until the cache is there or this process may build it, and meanwhile watch the process that is building."""
    owned, silence = OwnedFolder(family.parent, lock_name=f"{family.name}.lock"), Silence()
    stamps, earlier_failure = _stamps(sources), read_note(family.with_suffix(".failed"))
    for polls in itertools.count():
        checksums = Checksums(family)
        if not checksums.unknown(stamps) and (store := _open_whole(folder_of(family, checksums.of(stamps)))):
            return store
        family.parent.mkdir(parents=True, exist_ok=True)
        if owned.attempt():
            with contextlib.suppress(OwnershipLost), owned, _as_builder(family, owned, earlier_failure) as progress:
                return _open_or_build(sources, dataclasses.replace(conversion, progress=progress), family, owned)
        pulse = read_note(family.with_suffix(".progress"))
        if silence.observe(pulse) > conversion.stall_timeout:
            break
        if polls == round(5 / POLL_SECONDS):
            log.info("Waiting for %s to build the cache %s", process_in(pulse), family)
        time.sleep(POLL_SECONDS)
    raise TrainingError(
        f"{process_in(pulse)} is building the cache {family}, and has made no progress for "
        f"{conversion.stall_timeout:g} s. End that process if it is stopped or hung, and repeat the command; if it is "
        "only slow, raise parallel.timeout"
    )


@contextlib.contextmanager
def _as_builder(family: Path, owned: OwnedFolder, earlier_failure: str) -> Iterator[Callable[[], None]]:
    """Tell those who wait of progress and of failure, so that they report its error instead of each repeating it."""
    failure, pulse = family.with_suffix(".failed"), Pulse(family.with_suffix(".progress"))
    if (text := read_note(failure)) != earlier_failure:
        with contextlib.suppress(json.JSONDecodeError):  # it was removed, or cut short by a full disk
            record = json.loads(text)
            raise (UserError if record["is_users"] else TrainingError)(record["message"])
    try:
        pulse.beat()
        yield pulse.beat
    except (UserError, TrainingError) as error:
        record = {"attempt": uuid.uuid4().hex, "message": str(error), "is_users": isinstance(error, UserError)}
        with contextlib.suppress(OSError):
            owned.write(failure, json.dumps(record))
        raise
    finally:
        with contextlib.suppress(OSError):
            pulse.path.unlink()


def _open_or_build(sources: list[Source], conversion: Conversion, family: Path, owned: OwnedFolder) -> Store:
    remembered = Checksums(family)
    checksums = remembered.of(_stamps(sources), conversion.progress)
    remembered.save()
    folder = folder_of(family, checksums)
    if folder.exists():
        try:
            return Store(folder)
        except Damaged as damage:
            log.warning("The cache %s is damaged (%s), so it is built again", folder, damage)
        owned.remove(folder)
    with new_draft(family, owned) as draft:
        manifest = write_frames(sources, conversion, draft)
        if remembered.of(_stamps(sources), conversion.progress) != checksums:
            raise UserError(f"{conversion.config.path} changed while it was read; start again once it is fully written")
        write_manifest(draft, manifest | {"checksums": checksums})
        owned.publish(draft, folder)
    return Store(folder)


def _open_whole(folder: Path) -> Store | None:
    try:
        return Store(folder) if folder.exists() else None
    except (Damaged, OSError):  # the attempt under the lock meets it again, and deals with it
        return None


def _stamps(sources: list[Source]) -> Stamps:
    return stamp(path for _, path in files_of(sources))


@contextlib.contextmanager
def _explained(root: Path, setting: str) -> Iterator[None]:
    """Turn a lack of room, memory or permission into an error with a hint. `setting` is what moves `root`."""
    try:
        yield
    except Damaged as damage:
        raise TrainingError(f"a new cache in {root} is damaged ({damage}); set {setting} to another disk") from damage
    except (MemoryError, OSError) as error:
        if isinstance(error, MemoryError) or error.errno == errno.ENOMEM:
            hint = "give the job more memory, or lift its limit on address space (ulimit -v)"
            raise TrainingError(f"memory ran out for the cache in {root}; {hint}") from error
        if error.errno in NO_ROOM:
            raise UserError(f"the cache cannot be written in {root}: {no_room(error, setting)}") from error
        hint = f"set {setting} to a writable folder with room"
        raise UserError(f"the cache cannot be written in {root} ({error}); {hint}") from error
