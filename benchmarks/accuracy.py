"""Train on the public data sets with one thread, and print the table of test errors in README.md.

python -m benchmarks.accuracy FOLDER [CASE ...] [key=value ...] [--out RUNS]

FOLDER holds the data sets of docs/performance.md, each in a folder of its name. With no CASE, all of them run, which
takes about two hours. A finished run in RUNS is not trained again.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

ACCURATE = "experiment=accurate"
LONG_MOMENTUM = "optimizer.beta1=0.99"  # it suits one molecule, and diverges on many_elements
CASES = {
    "acetylacetone-default": ["trainer.max_epochs=20"],
    "many_elements-default": ["trainer.max_epochs=6"],
    "silicon-default": ["trainer.max_epochs=20"],
    "acetylacetone-accurate": [ACCURATE, LONG_MOMENTUM],
    "ethanol-accurate": [ACCURATE, LONG_MOMENTUM, "data.valid_fraction=0.05"],  # 950 frames, as published
    "many_elements-accurate": [ACCURATE, "trainer.max_epochs=30", "data.valid_fraction=0.02"],
}
# The errors in which each set is published: of the energy, and of the forces.
ERRORS = {"acetylacetone": ("energy_rmse", "forces_rmse"), "ethanol": ("energy_mae", "forces_mae")}
OF_SOLIDS = "energy_per_atom_mae", "forces_mae"


def train(data: Path, run: Path, overrides: list[str]) -> float:
    """Return the seconds from the start of the process to its end, with any compilation."""
    clock = run.with_suffix(".json")
    if not clock.exists() or json.loads(clock.read_text())["overrides"] != overrides:
        if run.exists():  # it would be resumed, and only the rest of it timed
            raise SystemExit(f"{run} is unfinished or has other settings; remove it, or choose another --out")
        command = [sys.executable, "-m", "mlip", "train", "--datadir", str(data), f"run_dir={run}", *overrides]
        start = time.monotonic()
        subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=sys.stderr, check=True)
        clock.write_text(json.dumps({"overrides": overrides, "seconds": time.monotonic() - start}))
    return json.loads(clock.read_text())["seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("words", nargs="*", help=f"overrides, and any of {', '.join(CASES)}")
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"))
    options = parser.parse_args()
    overrides = [word for word in options.words if word not in CASES]
    print("| case | test set | errors | energy, meV | force, meV/Å | minutes |\n|---|---|---|---|---|---|")
    for case in [word for word in options.words if word in CASES] or CASES:
        data, run = case.split("-")[0], options.out / case
        seconds = train(options.folder / data, run, ["trainer.device=cpu", *CASES[case], *overrides])
        energy, forces = ERRORS.get(data, OF_SOLIDS)
        for name, errors in json.loads((run / "metrics.json").read_text()).items():
            if name.startswith("test"):
                figures = f"{1e3 * errors[energy]:.2f} | {1e3 * errors[forces]:.2f} | {seconds / 60:.1f}"
                print(f"| {case} | {name} | {energy}, {forces} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
