"""Convert many sections, in parallel where that pays."""

import contextlib
import logging
import os
import re
import signal
import threading
import time
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import BrokenExecutor, Future, wait
from multiprocessing import resource_tracker
from pathlib import Path

from tqdm import tqdm

from mlip.core.errors import TrainingError
from mlip.data.cache.convert import Conversion, FileSection, Tally, convert
from mlip.data.cache.store import ROW
from mlip.graph.neighbors import import_vesin_alone
from mlip.system.liveness import POLL_SECONDS, Pulse, Silence, process_in, read_note, this_process

log = logging.getLogger(__name__)

PARALLEL_BYTES = 8 << 20  # less is read before workers have started
MAX_WORKERS = 32
START_SECONDS = 15.0  # allowed for a worker's imports, during which it has no pulse

_JOB_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)

_pulse: Pulse | None = None  # in a worker: that of the section which it is converting
_beating = threading.Lock()  # or a late beat could write a finished section's pulse again


def convert_all(parts: Mapping[Path, FileSection], conversion: Conversion) -> Generator[Tally, None, None]:
    """Convert each section into its folder, and yield the tallies in order."""
    total = sum(section.size for section in parts.values())
    if total < PARALLEL_BYTES:
        yield from (convert(section, conversion, part) for part, section in parts.items())
        return
    log.info("Reading %.0f MB of data into the cache %s", total / 1e6, _cache_of(min(parts)))
    frames, started_by = 0, time.monotonic() + START_SECONDS
    try:
        with (
            _submitted(parts, conversion) as futures,
            tqdm(total=total, desc="Reading", unit="B", unit_scale=True, leave=False, disable=None) as bar,
        ):
            for part, future in futures.items():
                for _ in _watch(future, part, parts[part], conversion, started_by):
                    written = sum(table.stat().st_size for table in part.glob("table.bin")) // ROW.itemsize
                    bar.set_postfix(frames=str(frames + written))  # one section can be a whole compressed file
                frames += future.result().read
                bar.set_postfix(frames=str(frames), refresh=False)
                bar.update(parts[part].size)
                yield future.result()
    except BrokenExecutor as error:
        raise _killed(parts, error) from error


@contextlib.contextmanager
def _submitted(parts: Mapping[Path, FileSection], conversion: Conversion) -> Iterator[dict[Path, Future[Tally]]]:
    # `multiprocessing` would import the user's script again in each worker, or leave the cache's lock with orphans.
    from loky import ProcessPoolExecutor, cpu_count

    count, threads = min(cpu_count(), MAX_WORKERS, len(parts)), {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    task = Conversion(conversion.config, conversion.cutoff, conversion.stall_timeout)  # without the builder's pulse
    # Each of these starts a helper process and may then unblock signals, so each has a block of its own.
    with _job_signals_blocked():
        resource_tracker.ensure_running()
    with _job_signals_blocked():
        workers = ProcessPoolExecutor(count, initializer=_start_worker, initargs=(os.getpid(),), env=threads)
    try:
        with _job_signals_blocked():
            futures = {part: workers.submit(_convert, section, task, part) for part, section in parts.items()}
        yield futures
    finally:
        workers.shutdown(kill_workers=True)


@contextlib.contextmanager
def _job_signals_blocked() -> Iterator[None]:
    """Block the job's signals, which are the builder's to handle. Processes started here never see one."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, _JOB_SIGNALS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _watch(
    future: Future[Tally], part: Path, section: FileSection, conversion: Conversion, started_by: float
) -> Iterator[None]:
    """Yield at every poll until the section is done. Pass its worker's progress on, and raise if it stalls."""
    silence = Silence()
    while not wait([future], timeout=POLL_SECONDS).done:
        pulse = read_note(_pulse_of(part))
        is_starting = not pulse and time.monotonic() < started_by
        if is_starting or not silence.observe(pulse):
            conversion.progress()
        elif silence.seconds > conversion.stall_timeout:
            raise TrainingError(
                f"{section.source.name}: the worker that reads it ({process_in(pulse)}) made no progress for "
                f"{conversion.stall_timeout:g} s, so {this_process()} gave up building the cache {_cache_of(part)}. "
                "Check that the disks of the data and the cache answer, and repeat the command"
            )
        yield


def _killed(parts: Mapping[Path, FileSection], error: BrokenExecutor) -> TrainingError:
    unfinished = sorted({section.source.name for part, section in parts.items() if _pulse_of(part).exists()})
    during = f" in reading {' or '.join(unfinished)}" if unfinished else ""
    by = f" by {named[0]}" if (named := re.search(r"SIG[A-Z]+(?=\(-)", str(error))) else ""
    return TrainingError(
        f"a worker for the cache {_cache_of(min(parts))} was killed{by}{during}, most likely because memory ran out. "
        "Give the job more memory, or use fewer workers with LOKY_MAX_CPU_COUNT=1, and repeat the command"
    )


def _cache_of(part: Path) -> Path:
    return part.parent.with_suffix("")


def _pulse_of(part: Path) -> Path:
    return part.with_suffix(".progress")


def _convert(section: FileSection, conversion: Conversion, part: Path) -> Tally:
    global _pulse
    _pulse = Pulse(_pulse_of(part))
    _pulse.beat()
    try:
        return convert(section, conversion, part)
    finally:
        with _beating:
            _pulse = None
        _pulse_of(part).unlink(missing_ok=True)


def _start_worker(builder: int) -> None:
    os.setpgid(0, 0)  # the kernel then wakes a stopped worker whose builder has died, so that it can end
    os.dup2(2, 1)  # whatever a reader prints must not mix with the command's output
    threading.Thread(target=_attend, args=(builder,), daemon=True).start()
    import_vesin_alone()


def _attend(builder: int) -> None:
    """End with the builder, and beat while the worker computes: some readers parse a whole file before any frame."""
    worked = 0.0
    while os.getppid() == builder:
        time.sleep(POLL_SECONDS)
        if (now := time.process_time() - time.thread_time()) > worked + 1e-3:
            worked = now
            with _beating:
                if _pulse:
                    _pulse.beat()
    os._exit(1)
