"""Whether the cache and the run folder can be written, locked and shared. Neither is made, and nothing is left."""

import contextlib
import dataclasses
import mmap
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlip.parallel.world import World
from mlip.system.locks import SILENT_SECONDS, try_flock
from mlip.workflows.doctor.report import Finding, gravest

LEAST_ROOM = 1e9  # bytes
_PROBE = "probe"


@dataclass(frozen=True)
class Folder:
    path: Path
    setting: str  # what moves it
    is_shared: bool  # all ranks must see the same one
    needs: float = LEAST_ROOM  # bytes


def check_folder(folder: Folder, world: World, hosts: Sequence[str]) -> Finding:
    """Each rank tries the folder by itself. Then the others look for a file that rank 0 has locked."""
    with contextlib.ExitStack() as held:
        try:
            scratch = held.enter_context(_scratch(folder.path))
            mine = _try_out(folder, scratch, held)
        except OSError as error:
            scratch, mine = Path(), _unwritable(folder, error)
        finding = gravest(world.gather(mine), hosts)
        has_probes = all(world.gather(bool(mine.facts)))
        if world.size == 1 or finding.status == "failed" or not has_probes:
            return finding
        probe = scratch.with_name(world.on_main(lambda: scratch.name)) / _PROBE
        return _between_ranks(folder, finding, world.gather(_look_at(probe)), hosts)


@contextlib.contextmanager
def _scratch(path: Path) -> Iterator[Path]:
    """A temporary folder on the file system that `path` is on, or would be. If it can be, it is outside `path`."""
    path = Path(os.path.realpath(path))
    base = next(place for place in (path, *path.parents) if os.path.lexists(place))
    may_write = base.is_dir() and os.access(base, os.W_OK | os.X_OK)
    if base == path and may_write and os.access(base.parent, os.W_OK) and not os.path.ismount(base):
        base = base.parent
    with tempfile.TemporaryDirectory(prefix=".mlip-doctor-", dir=base, ignore_cleanup_errors=True) as scratch:
        yield Path(scratch)


def _try_out(folder: Folder, scratch: Path, held: contextlib.ExitStack) -> Finding:
    """Leaves the probe locked for as long as `held`."""
    file = held.enter_context((scratch / _PROBE).open("w+b"))
    file.write(os.urandom(1 << 20))  # free space says nothing of a quota
    file.flush()
    os.fsync(file.fileno())
    free, move = shutil.disk_usage(scratch).free, f"set {folder.setting} to a folder"
    facts = {"path": str(folder.path), "free_bytes": free}
    try:
        try_flock(file.fileno())
    except OSError as error:
        cause = f"{folder.path} is on a file system without locks (flock: {error}), where only a timer keeps jobs apart"
        return Finding("failed", f"{cause}; {move} on another, such as $SCRATCH at NERSC", facts)
    try:
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ).close()
    except OSError as error:
        cause = f"{folder.path} is on a file system that cannot map files into memory ({error})"
        return Finding("failed", f"{cause}; {move} on another", facts)
    if free < folder.needs:
        cause = f"{folder.path} has {free / 1e9:,.2f} GB free, and may need {folder.needs / 1e9:,.0f}"
        return Finding("warning", f"{cause}; make room, or {move} with more", facts)
    return Finding("ok", f"{folder.path}: {free / 1e9:,.0f} GB free, and locks work", facts)


def _unwritable(folder: Folder, error: OSError) -> Finding:
    state = "written" if os.path.isdir(folder.path) else "made"
    message = f"{folder.path} cannot be {state} ({error.strerror}); set {folder.setting} to a writable folder with room"
    if state == "written" and not folder.is_shared and any(folder.path.glob("v*/manifest.json")):
        return Finding("warning", f"only the caches that are already there can be used: {message}")
    return Finding("failed", message)


def _look_at(probe: Path) -> str:
    """What becomes of an attempt to lock a file that is locked."""
    try:
        with probe.open("r+b") as file:
            return "granted" if try_flock(file.fileno()) else "refused"
    except FileNotFoundError:
        return "unseen"


def _between_ranks(folder: Folder, finding: Finding, outcomes: list[str], hosts: Sequence[str]) -> Finding:
    def first(outcome: str) -> str:
        rank = outcomes.index(outcome, 1)
        return f"rank {rank} on {hosts[rank]}"

    status, others = finding.status, outcomes[1:]
    if "unseen" in others and folder.is_shared:
        cause = f"{first('unseen')} does not see the {folder.path} of rank 0"
        status, message = "failed", f"{cause}; set {folder.setting} to a folder that all nodes share"
    elif "granted" in others:
        cause = f"{first('granted')} got a lock in {folder.path} that rank 0 holds, as on Lustre with localflock"
        effect = f"Jobs work, but one that is suspended for {SILENT_SECONDS:.0f} s can lose its place to another"
        status, message = "warning", f"{cause}. {effect}; to rule that out, set {folder.setting} to another file system"
    elif "unseen" in others:
        message = f"{finding.message}\n{first('unseen')} has a folder of its own, and builds its own cache there"
    else:
        message = (
            f"{finding.message}\nall ranks see it, and a lock keeps {'nodes' if len(set(hosts)) > 1 else 'them'} apart"
        )
    facts = finding.facts | {"lock_of_rank_0": {outcome: others.count(outcome) for outcome in sorted(set(others))}}
    return dataclasses.replace(finding, status=status, message=message, facts=facts)
