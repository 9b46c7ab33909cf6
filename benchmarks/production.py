"""A silicon model in long and large dynamics, on idle cores. The figures are in docs/performance.md.

python -m benchmarks.production cores MODEL     8,000 atoms in LAMMPS, with one core, two ranks and two threads
python -m benchmarks.production million MODEL   the time and memory of 10,000 atoms and of a million, in ASE
python -m benchmarks.production heat MODEL      216 atoms in LAMMPS: 100 ps at 1,000 K, and then 20 ps of NVE
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.silicon_speed import SILICON, speed
from mlip import MLIPCalculator, keep_freed_memory

CRYSTAL = """\
units metal
lattice diamond {constant}
region box block 0 {cells} 0 {cells} 0 {cells}
create_box 1 box
create_atoms 1 box
mass 1 28.085
pair_style mlip
pair_coeff * * "{model}" Si
timestep 0.001
velocity all create 2000 1 loop geom
fix move all nve
"""
TIMED = """\
displace_atoms all random 0.1 0.1 0.1 1 units box
run 2
run {steps}
"""
HEATED = """\
compute bonds all coord/atom cutoff 3.0
compute counts all reduce min c_bonds
compute moved all displace/atom
compute farthest all reduce max c_moved[4]
fix bath all langevin 1000 1000 1.0 1 zero yes
thermo_style custom step temp c_counts c_farthest etotal
thermo 100
run 100000
unfix bath
run 20000
"""


def lammps(model: Path, cells: int, commands: str, ranks: int = 1, threads: int = 1) -> str:
    """The log."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in").write_text(CRYSTAL.format(constant=SILICON, cells=cells, model=model) + commands)
        command = ["mpirun", "-n", str(ranks), sys.executable, "-m", "mlip", "lammps", "in", "--device", "cpu"]
        subprocess.run(
            [*command, "-screen", "none"], cwd=folder, env=os.environ | {"OMP_NUM_THREADS": str(threads)}, check=True
        )
        return Path(folder, "log.lammps").read_text()


def cores(model: Path) -> None:
    def step(steps: int, ranks: int = 1, threads: int = 1) -> float:
        log = lammps(model, 10, TIMED.format(steps=steps), ranks, threads)
        return float(re.findall(r"Loop time of (\S+)", log)[-1]) / steps

    steps = max(4, round(2 / step(2)))
    turns = np.array([(step(steps), step(steps, ranks=2), step(steps, threads=2)) for _ in range(5)])
    print(f"{1e6 * np.median(turns[:, 0]) / 8000:.1f} µs an atom on one core")
    for name, ratios in zip(("ranks", "threads"), (turns[:, :1] / turns[:, 1:]).T, strict=True):
        print(f"Two {name}: {np.median(ratios):.2f} times as fast, from {ratios.min():.2f} to {ratios.max():.2f}")


def million(model: Path) -> None:
    keep_freed_memory()
    small = speed(MLIPCalculator(model, device="cpu"), (10, 5, 25), 50)
    start = time.perf_counter()
    large = speed(MLIPCalculator(model, device="cpu"), (50, 50, 50), 1)
    print(f"An atom takes {large / small / 100:.2f} times as long. In all: {time.perf_counter() - start:.0f} s")


def heat(model: Path) -> None:
    tables = re.findall(r"Step .*\n((?:[ \d.e+-]+\n)+)", lammps(model, 3, HEATED))
    heated, free = (np.loadtxt(table.splitlines()) for table in tables)
    print(
        f"Mean temperature {heated[:, 1].mean():.0f} K. Fewest neighbours within 3 Å: {heated[:, 2].min():.0f}. "
        f"Farthest from its site: {heated[:, 3].max():.2f} Å"
    )
    print(f"Drift in NVE: {np.polyfit(free[:, 0] / 1000, 1000 * free[:, 4] / 216, 1)[0]:.2g} meV/atom/ps")


if __name__ == "__main__":
    {"cores": cores, "million": million, "heat": heat}[sys.argv[1]](Path(sys.argv[2]).resolve())
