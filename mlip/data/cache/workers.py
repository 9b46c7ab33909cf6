"""Converting many sections, in parallel where that pays."""

import logging
import os
import threading
import time
from collections.abc import Generator, Mapping
from concurrent.futures import wait
from pathlib import Path

from tqdm import tqdm

from mlip.config.schema import DataConfig
from mlip.data.cache.convert import Section, Tally, convert
from mlip.data.cache.store import ROW
from mlip.data.neighbors import import_vesin_alone

log = logging.getLogger(__name__)

PARALLEL_BYTES = 8 << 20  # less is read before workers have started
MAX_WORKERS = 32


def convert_all(parts: Mapping[Path, Section], config: DataConfig, cutoff: float) -> Generator[Tally, None, None]:
    """Convert each section into its folder. The tallies come in order."""
    total = sum(section.size for section in parts.values())
    if total < PARALLEL_BYTES:
        yield from (convert(section, config, cutoff, part) for part, section in parts.items())
        return
    # `multiprocessing` would import the user's script again in each worker, or leave the cache's lock with orphans.
    from loky import ProcessPoolExecutor, cpu_count

    log.info("Reading %.0f MB of data into the cache %s", total / 1e6, min(parts).parent.with_suffix(""))
    count, threads = min(cpu_count(), MAX_WORKERS, len(parts)), {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    workers, frames = ProcessPoolExecutor(count, initializer=_start_worker, initargs=(os.getpid(),), env=threads), 0
    try:
        futures = {part: workers.submit(convert, section, config, cutoff, part) for part, section in parts.items()}
        with tqdm(total=total, desc="Reading", unit="B", unit_scale=True, leave=False, disable=None) as bar:
            for part, future in futures.items():
                while not wait([future], timeout=1).done:  # one section can be a whole compressed file
                    written = sum(table.stat().st_size for table in part.glob("table.bin")) // ROW.itemsize
                    bar.set_postfix(frames=str(frames + written))
                frames += future.result().read
                bar.set_postfix(frames=str(frames), refresh=False)
                bar.update(parts[part].size)
                yield future.result()
    finally:
        workers.shutdown(kill_workers=True)


def _start_worker(builder: int) -> None:
    def end_with_builder() -> None:
        while os.getppid() == builder:
            time.sleep(0.5)
        os._exit(1)

    os.setpgid(0, 0)  # a signal for the job is the builder's to handle
    os.dup2(2, 1)  # whatever a reader prints must not mix with the command's output
    threading.Thread(target=end_with_builder, daemon=True).start()
    import_vesin_alone()
