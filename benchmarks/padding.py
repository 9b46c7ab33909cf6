"""What frames of unlike density cost: slots for each real edge, and the memory that one dense cell adds to molecules.

python -m benchmarks.padding DATA
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms
from ase.build import molecule
from ase.calculators.emt import EMT

from mlip.config.schema import DataConfig, ModelConfig
from mlip.data.frames import Frames
from mlip.data.sampling.plan import BatchPlan
from mlip.graph.microbatches import Cutter
from mlip.preparation.prepare import load_dataset


def slots_per_edge(frames: Frames, batch_size: int) -> tuple[float, float]:
    """Over an epoch on one rank; and the micro-batches in a step."""
    plan = BatchPlan(len(frames), batch_size, seed=0)
    cutter = Cutter(frames.sizes, frames.most_neighbors, DataConfig.max_atoms)
    microbatches = [
        microbatch for step in range(plan.steps_per_epoch) for microbatch in cutter.deal(plan.batch(step), 1)[0]
    ]
    slots = sum(frames.sizes[microbatch].sum() * frames.most_neighbors[microbatch].max() for microbatch in microbatches)
    return slots / (2 * frames.pairs.sum()), len(microbatches) / plan.steps_per_epoch


def peak_megabytes(with_dense_cell: bool, folder: Path) -> float:
    """Of a whole run whose one batch is 100 ethanol molecules, and perhaps a hydrogen atom in a cell of 1.26 Å."""
    frames, rng = [molecule("CH3CH2OH") for _ in range(100)], np.random.default_rng(0)
    frames += [Atoms("H", cell=[1.26] * 3, pbc=True)] if with_dense_cell else []
    for atoms in frames:
        atoms.rattle(0.05, rng=rng)
        atoms.calc = EMT()
        atoms.get_forces()
    folder.mkdir()
    ase.io.write(folder / "train.xyz", frames)
    settings = ["data.batch_size=101", "data.valid_fraction=0", "data.test_fraction=0", "trainer.max_steps=2"]
    settings += ["trainer.device=cpu", f"run_dir={folder / 'run'}", f"data.cache_dir={folder / 'cache'}"]
    command = [sys.executable, "-m", "mlip", "train", "--datadir", str(folder / "train.xyz"), *settings]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"this failed: {' '.join(command)}")
    return usage.ru_maxrss / 1000


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        alone, mixed = (peak_megabytes(dense, Path(scratch) / str(dense)) for dense in (False, True))
    print(f"peak memory: {alone:.0f} MB for the molecules, {mixed:.0f} MB with the dense cell ({mixed / alone:.2f}×)")
    frames = load_dataset(DataConfig(path=sys.argv[1]), ModelConfig.cutoff).train
    for batch_size in (5, 32, 256):
        slots, microbatches = slots_per_edge(frames, batch_size)
        print(f"batch size {batch_size}: {slots:.2f} slots a real edge, in {microbatches:.1f} microbatches a step")


if __name__ == "__main__":
    main()
