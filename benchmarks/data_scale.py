"""How the data layer scales from 20,000 to 200,000 frames of 32 atoms. Linux only; needs 4 GB of disk.

    python benchmarks/data_scale.py FOLDER [--parts build,baseline,read,train]

FOLDER keeps the generated files and the caches between calls. Prints one line of JSON for each measurement.
"""

import argparse
import json
import os
import re
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from ase.build import bulk

CUTOFF = 5.0
ROOT = Path(__file__).resolve().parents[1]

BUILD = f"""
import sys
from mlip.cli.inspect import run
from mlip.config.schema import DataConfig
run(DataConfig(path=sys.argv[1]), {CUTOFF}, as_json=True)
"""
# vesin at its best: one calculator, one thread, and no import of torch.
BASELINE = f"""
import sys
sys.modules["torch"] = None
import ase.io, vesin
search = vesin.NeighborList(cutoff={CUTOFF}, full_list=False, n_threads=1)
for atoms in ase.io.iread(sys.argv[1]):
    search.compute(atoms.positions, atoms.cell.array, atoms.pbc, quantities="PS")
"""
# The median CPU time of opening a finished cache, and of collating 32 random frames from it.
READ = f"""
import json, statistics, sys, time
import numpy as np
from mlip.config.schema import DataConfig
from mlip.data.cache.build import open_cache
from mlip.data.frames import Frames
from mlip.readers.discovery.files import find_sources

def milliseconds(action, repeats):
    times = []
    for _ in range(repeats):
        start = time.process_time()
        action()
        times.append(time.process_time() - start)
    return round(1000 * statistics.median(times), 2)

arguments = find_sources(sys.argv[1])[0], DataConfig(path=sys.argv[1]), {CUTOFF}
frames, random = Frames(open_cache(*arguments)), np.random.default_rng(0)
batch_ms = milliseconds(lambda: frames.batch(random.integers(len(frames), size=32)), 2000)
print(json.dumps(dict(open_ms=milliseconds(lambda: open_cache(*arguments), 9), batch_ms=batch_ms)))
"""


def generate(path: Path, frames: int) -> None:
    """Rattled silicon-germanium cells, labelled by springs that tie each atom to its site."""
    sites = bulk("Si", cubic=True, a=5.5).repeat((2, 2, 1))
    header = (
        f'{len(sites)}\nLattice="{" ".join(map(str, sites.cell.array.ravel()))}" '
        'Properties=species:S:1:pos:R:3:forces:R:3 energy=%.8f stress="' + " ".join(["%.8f"] * 9) + '" pbc="T T T"\n'
    )
    random = np.random.default_rng(0)
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path.with_suffix(".part"), "w") as file:
        for _ in range(frames):
            germanium = int(random.integers(len(sites)))
            rows = "".join(("Ge" if atom < germanium else "Si") + " %16.8f" * 6 + "\n" for atom in range(len(sites)))
            moves = random.normal(0, 0.08, (len(sites), 3))
            energy = -5.4 * len(sites) + 0.8 * germanium + 5 * (moves**2).sum()
            stress = 10 * moves.T @ moves / sites.get_volume()
            values = np.hstack([sites.positions + moves, -10 * moves])
            file.write((header + rows) % (energy, *stress.ravel().tolist(), *values.ravel().tolist()))
    path.with_suffix(".part").rename(path)


def private_megabytes(pid: int) -> float:
    """Anonymous resident memory of a process and its descendants; the mapped cache is not private."""
    try:
        own = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
        children = " ".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")).split()
    except OSError:
        return 0.0
    return (int(own[1]) * 1024 / 1e6 if own else 0.0) + sum(private_megabytes(int(child)) for child in children)


def environment(cache: Path) -> dict[str, str]:
    return os.environ | {"MLIP_CACHE_DIR": str(cache), "OMP_NUM_THREADS": "1"}


def measure(arguments: list[str], cache: Path, log: Path | None = None) -> dict[str, float]:
    def cpu_seconds() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    result = {"private_mb": 0.0}
    start, cpu_before = time.perf_counter(), cpu_seconds()
    process = subprocess.Popen(
        [sys.executable, *arguments], env=environment(cache), cwd=ROOT, stdout=subprocess.DEVNULL
    )
    while process.poll() is None:
        result["private_mb"] = max(result["private_mb"], private_megabytes(process.pid))
        if log and "first_step_s" not in result and log.exists() and "Training:" in log.read_text():
            result["first_step_s"] = time.perf_counter() - start
        time.sleep(0.05)
    if process.returncode:
        sys.exit(f"{arguments} ended with status {process.returncode}")
    result |= {"wall_s": time.perf_counter() - start, "cpu_s": cpu_seconds() - cpu_before}
    if log and (waiting := re.search(r"waiting for data ([\d.]+)%", log.read_text())):
        result["waiting_percent"] = float(waiting[1])
    return {name: round(value, 1) for name, value in result.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--parts", default="build,baseline,read,train")
    parser.add_argument("--frames", type=int, nargs="+", default=[20_000, 200_000])
    parser.add_argument("--steps", type=int, default=400)
    options = parser.parse_args()
    folder = options.folder.resolve()

    for frames in options.frames:
        data, cache, run = folder / f"{frames}.xyz", folder / f"cache-{frames}", folder / f"run-{frames}"
        if not data.exists():
            generate(data, frames)
        for part in options.parts.split(","):
            if part == "build":
                shutil.rmtree(cache, ignore_errors=True)
                result = measure(["-c", BUILD, str(data)], cache)
                result["cache_mb"] = round(sum(path.stat().st_size for path in cache.rglob("*.bin")) / 1e6)
            elif part == "baseline":
                result = measure(["-c", BASELINE, str(data)], cache)
            elif part == "read":
                measure(["-c", BUILD, str(data)], cache)
                command = [sys.executable, "-c", READ, str(data)]
                result = json.loads(subprocess.check_output(command, env=environment(cache), cwd=ROOT))
            else:
                measure(["-c", BUILD, str(data)], cache)  # the run below is then a second start
                shutil.rmtree(run, ignore_errors=True)
                overrides = [f"run_dir={run}", f"trainer.max_steps={options.steps}", f"model.cutoff={CUTOFF}"]
                result = measure(["train.py", "--datadir", str(data), *overrides], cache, run / "train.log")
            print(json.dumps({"part": part, "frames": frames} | result), flush=True)


if __name__ == "__main__":
    main()
