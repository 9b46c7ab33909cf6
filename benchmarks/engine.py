"""Time the native engine in ASE's dynamics, on one thread. The figures are in docs/performance.md.

python -m benchmarks.engine peak MODEL             a silicon model's share of the core's speed in large matrix products
python -m benchmarks.engine elements MODEL         a model of many elements, on a lattice of one metal and of twenty
python -m benchmarks.engine release SILICON COMMIT a model that an earlier commit trains on that data, run by it and now
"""

import os
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np
import torch
from ase import Atoms, units
from ase.build import bulk
from ase.md.verlet import VelocityVerlet

import mlip
from benchmarks.silicon_speed import SILICON

ROOT = Path(__file__).parents[1]
METALS = "Ti V Cr Mn Fe Co Ni Cu Zr Nb Mo Ru Rh Pd Hf Ta W Re Ir Pt"


def microseconds(model: str, atoms: Atoms) -> float:
    """For an atom and a step, as the median of turns that each have their share of neighbour searches."""
    atoms.rattle(0.05)
    atoms.set_velocities(
        np.random.default_rng(0).normal(size=(len(atoms), 3)) * (600 * units.kB / atoms.get_masses()[:, None]) ** 0.5
    )
    atoms.calc = mlip.MLIPCalculator(model, device="cpu")
    dynamics = VelocityVerlet(atoms, units.fs)
    dynamics.run(3)
    return 1e6 * np.median(timeit.repeat(dynamics.step, number=20, repeat=3)) / 20 / len(atoms)


def silicon(model: str) -> float:
    return microseconds(model, bulk("Si", a=SILICON, cubic=True).repeat(5))


def multiply_adds(width: int, layers: int, max_l: int, edges: float) -> float:
    """For an atom's energy and forces, without what the engine works out twice to save memory."""
    components, sent = (max_l + 1) ** 2, width + -(-width // 3)
    matrices = (
        components * (2 * layers * width + width + (layers - 1) * (2 * sent + width)) + layers * (max_l + 3) * width
    )
    matrices += ((layers - 1) * (max_l + 2) + 1) * width
    of_first, of_later = (12 + 3 * components) * width, (12 + 3 * components) * sent + 4 * components * width
    return 2 * matrices * width + edges * (of_first + (layers - 1) * of_later)


def peak(model: str) -> None:
    from mlip.models.file.model_file import read_model

    sizes, matrix = read_model(model).spec.arguments, torch.randn(1024, 1024)
    most = 2 * 1024**3 / min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=20)) / 1e9
    work, time = 2 * multiply_adds(sizes.width, sizes.layers, sizes.max_l, 28) / 1e3, silicon(model)
    print(
        f"{work:.0f} kFLOP an atom in {time:.1f} µs: {work / time:.0f} GFLOP/s, {work / time / most:.0%} of {most:.0f}"
    )


def elements(model: str) -> None:
    for count in (1, 20):
        atoms = bulk("W", a=3.15, cubic=True).repeat(8)
        atoms.symbols = np.random.default_rng(0).choice(METALS.split()[-count:] if count > 1 else ["W"], len(atoms))
        print(f"{count} elements, {len(atoms):,} atoms: {microseconds(model, atoms):.1f} µs an atom")


def release(data: str, commit: str) -> None:
    def python(package: str | Path, *words: str) -> str:
        options = {"cwd": package, "env": os.environ | {"PYTHONPATH": str(ROOT)}, "text": True}
        return subprocess.check_output([sys.executable, *words], **options)

    with tempfile.TemporaryDirectory() as old:
        archive = subprocess.check_output(["git", "archive", commit, "mlip", "conf", "data"], cwd=ROOT)
        subprocess.run(["tar", "-xC", old], input=archive, check=True)
        python(
            old, "-m", "mlip", "train", "--datadir", str(Path(data).resolve()), "trainer.max_epochs=1", "run_dir=run"
        )
        timed = "-m", "benchmarks.engine", "silicon", f"{old}/run"
        for _ in range(3):
            then, now = (float(python(package, *timed)) for package in (old, ROOT))
            print(f"µs an atom: {then:.1f} at {commit} and {now:.1f} now, which is {then / now:.2f} times as fast")


if __name__ == "__main__":
    torch.set_num_threads(1)
    mlip.keep_freed_memory()
    commands = {"peak": peak, "elements": elements, "release": release, "silicon": lambda model: print(silicon(model))}
    commands[sys.argv[1]](*sys.argv[2:])
