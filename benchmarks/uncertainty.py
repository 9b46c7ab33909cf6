"""Does a model know its own errors, and what does it cost to ask?

    python -m benchmarks.uncertainty MODEL [MODEL ...]

On the test frames of the first model's run: each model's expected errors beside its true ones, and of several also the
spread of their committee. The figures are in docs/performance.md.
"""

import argparse
import statistics
import time

import numpy as np
from ase import Atoms

from mlip import MLIPCalculator, keep_freed_memory
from mlip.config.schema import build_section
from mlip.data.frames import Frames
from mlip.graph.batch import Batch
from mlip.inference.select import select_engine
from mlip.models.file.model_file import ModelFile, read_model
from mlip.parallel.world import World
from mlip.scoring.metrics import expected_errors, uncertainty_metrics
from mlip.scoring.scores import map_microbatches, predict
from mlip.workflows.evaluate.own_frames import own_sets, recorded_settings

LARGE = 1000  # atoms
SECONDS = 4  # of plain calls, for each size


def compare(title: str, models: list[ModelFile], frames: Frames) -> None:
    engine = select_engine(models, "cpu", "float32", uncertainty=len(models) == 1)

    def of_microbatch(_: list[int], batch: Batch) -> np.ndarray:
        found = predict(engine, batch)
        if len(models) > 1:  # its spread, as it is, stands for the uncertainty
            found |= {"forces_uncertainty": found["forces_std"].norm(dim=1), "energy_uncertainty": found["energy_std"]}
        return expected_errors(found, batch)

    expected = np.concatenate(list(map_microbatches(of_microbatch, frames, World(), 1000, engine.capabilities.extras)))
    figures, true = uncertainty_metrics(expected), 1000 * np.nanmean(expected[:, :, 1], 0)
    parts = [
        f"{name} {error:.3g} m{unit}, ratio {figures[f'{name}_uncertainty_ratio']:.2f}, "
        f"Spearman {figures[f'{name}_uncertainty_spearman']:.3f}"
        for name, unit, error in zip(("forces", "energy_per_atom"), ("eV/Å", "eV"), true, strict=True)
    ]
    print(f"{title}: {'; '.join(parts)}", flush=True)


def cost(model: ModelFile, atoms: Atoms) -> float:
    """The median ratio of processor times, for calls that take turns on atoms that move a little."""
    calculators = [MLIPCalculator(model, device="cpu", uncertainty=asked) for asked in (False, True)]
    times: list[list[float]] = [[], []]
    while len(times[0]) < 10 or sum(times[0][1:]) < SECONDS:
        atoms.rattle(1e-4, seed=len(times[0]))
        for place in (0, 1) if len(times[0]) % 2 else (1, 0):
            start = time.process_time()
            calculators[place].calculate(atoms)
            times[place].append(time.process_time() - start)
    return statistics.median(asked / plain for plain, asked in zip(*times, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    models = list(map(read_model, parser.parse_args().models))
    first = models[0]
    keep_freed_memory()
    config = build_section("data", recorded_settings(first))
    sets = own_sets(first, config, first.spec.reach.cutoff, first.spec.conditions).sets
    for name, frames in sets.items():
        for model in models:
            compare(f"{name}, {model.path}", [model], frames)
        if len(models) > 1:
            compare(f"{name}, the committee", models, frames)
    small = frames.atoms(0)
    for atoms in [small, *([small.repeat(int(np.ceil((LARGE / len(small)) ** (1 / 3))))] if small.pbc.all() else [])]:
        print(f"On {len(atoms):,} atoms, asking takes {cost(first, atoms):.2f} times as long as a plain call")


if __name__ == "__main__":
    main()
