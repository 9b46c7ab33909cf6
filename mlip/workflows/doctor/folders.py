"""Check that the cache and the run folder can be written, locked and shared, without making or leaving anything."""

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
from mlip.workflows.doctor.report import CheckResult, gravest

LEAST_ROOM = 1e9  # bytes
_PROBE = "probe"


@dataclass(frozen=True)
class Folder:
    path: Path
    setting: str  # what moves it
    is_shared: bool  # all ranks must see the same one
    needs: float = LEAST_ROOM  # bytes


def check_folder(folder: Folder, world: World, hosts: Sequence[str]) -> CheckResult:
    """Have each rank try the folder by itself, and then the others look for a file that rank 0 has locked."""
    with contextlib.ExitStack() as held:
        try:
            scratch = held.enter_context(_scratch(folder.path))
            mine = _try_out(folder, scratch, held)
        except OSError as error:
            scratch, mine = Path(), _unwritable(folder, error)
        result = gravest(world.gather(mine), hosts)
        has_probes = all(world.gather(bool(mine.facts)))
        if world.size == 1 or result.status == "failed" or not has_probes:
            return result
        probe = scratch.with_name(world.on_main(lambda: scratch.name)) / _PROBE
        return _between_ranks(folder, result, world.gather(_look_at(probe)), hosts)


@contextlib.contextmanager
def _scratch(path: Path) -> Iterator[Path]:
    """Yield a temporary folder on the file system that `path` is on, or would be; outside `path` if possible."""
    path = Path(os.path.realpath(path))
    base = next(place for place in (path, *path.parents) if os.path.lexists(place))
    may_write = base.is_dir() and os.access(base, os.W_OK | os.X_OK)
    if base == path and may_write and os.access(base.parent, os.W_OK) and not os.path.ismount(base):
        base = base.parent
    with tempfile.TemporaryDirectory(prefix=".mlip-doctor-", dir=base, ignore_cleanup_errors=True) as scratch:
        yield Path(scratch)


def _try_out(folder: Folder, scratch: Path, held: contextlib.ExitStack) -> CheckResult:
    """Write, lock and map a probe file, which stays locked for as long as `held` lasts."""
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
        return CheckResult("failed", f"{cause}; {move} on another, such as $SCRATCH at NERSC", facts)
    try:
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ).close()
    except OSError as error:
        cause = f"{folder.path} is on a file system that cannot map files into memory ({error})"
        return CheckResult("failed", f"{cause}; {move} on another", facts)
    if free < folder.needs:
        cause = f"{folder.path} has {free / 1e9:,.2f} GB free, and may need {folder.needs / 1e9:,.0f}"
        return CheckResult("warning", f"{cause}; make room, or {move} with more", facts)
    return CheckResult("ok", f"{folder.path}: {free / 1e9:,.0f} GB free, and locks work", facts)


def _unwritable(folder: Folder, error: OSError) -> CheckResult:
    state = "written" if os.path.isdir(folder.path) else "made"
    message = f"{folder.path} cannot be {state} ({error.strerror}); set {folder.setting} to a writable folder with room"
    if state == "written" and not folder.is_shared and any(folder.path.glob("v*/manifest.json")):
        return CheckResult("warning", f"only the caches that are already there can be used: {message}")
    return CheckResult("failed", message)


def _look_at(probe: Path) -> str:
    """Try to lock a file that rank 0 has locked, and return "granted", "refused" or "unseen"."""
    try:
        with probe.open("r+b") as file:
            return "granted" if try_flock(file.fileno()) else "refused"
    except FileNotFoundError:
        return "unseen"


def _between_ranks(folder: Folder, result: CheckResult, outcomes: list[str], hosts: Sequence[str]) -> CheckResult:
    def first(outcome: str) -> str:
        rank = outcomes.index(outcome, 1)
        return f"rank {rank} on {hosts[rank]}"

    status, others = result.status, outcomes[1:]
    if "unseen" in others and folder.is_shared:
        cause = f"{first('unseen')} does not see the {folder.path} of rank 0"
        status, message = "failed", f"{cause}; set {folder.setting} to a folder that all nodes share"
    elif "granted" in others:
        cause = f"{first('granted')} got a lock in {folder.path} that rank 0 holds, as on Lustre with localflock"
        effect = f"Jobs work, but one that is suspended for {SILENT_SECONDS:.0f} s can lose its place to another"
        status, message = "warning", f"{cause}. {effect}; to rule that out, set {folder.setting} to another file system"
    elif "unseen" in others:
        message = f"{result.message}\n{first('unseen')} has a folder of its own, and builds its own cache there"
    else:
        kept_apart = "nodes" if len(set(hosts)) > 1 else "them"
        message = f"{result.message}\nall ranks see it, and a lock keeps {kept_apart} apart"
    facts = result.facts | {"lock_of_rank_0": {outcome: others.count(outcome) for outcome in sorted(set(others))}}
    return dataclasses.replace(result, status=status, message=message, facts=facts)
