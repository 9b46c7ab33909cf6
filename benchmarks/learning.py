"""The figures of docs/performance.md. A run carries on in its folder OUT, and the logs go to OUT/log.

python -m benchmarks.learning copies OUT MODEL POOL    how many near-copies `mlip select` takes
python -m benchmarks.learning random OUT               selected frames against random ones, on copper-gold
python -m benchmarks.learning distil OUT DATA          a student against the same model on the DFT frames alone
"""

import contextlib
import json
import shutil
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms

import mlip
from mlip.cli.main import main
from mlip.config.learning import split_learn_words
from mlip.config.overrides import compose, shipped
from mlip.workflows.active_learning.job import run_learning
from mlip.workflows.active_learning.loop import Selector
from mlip.workflows.active_learning.selection import select

SMALL = ["model.width=16", "trainer.max_steps=200", "trainer.validate_every=50", "trainer.compile=false"]
EMT_LOOP = ["learn.calculator=ase.calculators.emt.EMT", "learn.frames=10", "learn.temperature=900"]
TEACHER = ["trainer.max_epochs=12", "trainer.compile=false", "data.group_by=null"]
STUDENT = ["experiment=md", "trainer.compile=false", "data.group_by=null"]


def copies(out: Path, model_path: str, pool_path: str) -> None:
    model, frames = mlip.load(model_path), ase.io.read(pool_path, ":")
    frames = [frames[index] for index in np.linspace(0, len(frames) - 1, min(200, len(frames))).astype(int)]
    uncertainties = np.array([found["forces_uncertainty"].mean() for found in model.predict(frames, uncertainty=True)])
    for rattle in (0.001, 0.005, 0.01, 0.02):
        near = [frames[uncertainties.argmax()].copy() for _ in range(30)]
        for seed, atoms in enumerate(near):
            atoms.rattle(rattle, seed)
            atoms.info["is_copy"] = True
        pool, output = out / f"pool-{rattle}.xyz", out / f"selected-{rattle}.xyz"
        ase.io.write(pool, frames + near)
        output.unlink(missing_ok=True)
        assert main(["select", model_path, "--datadir", str(pool), "--count", "10", "--output", str(output)]) == 0
        chosen = ase.io.read(output, ":")
        taken = sum("is_copy" in atoms.info for atoms in chosen)
        ratio = np.mean([atoms.info["MLIP_uncertainty"] for atoms in chosen]) / uncertainties.mean()
        report(f"moved by {rattle} Å: {taken} of the copies taken; {ratio:.2f} times the pool's mean uncertainty")


def at_random(seed: int) -> Selector:
    def draw(model: mlip.Model, samples: Iterable[Atoms], count: int) -> list[Atoms]:
        pool = list(samples)
        return [pool[index] for index in random.choice(len(pool), count, replace=False)]

    random = np.random.default_rng(seed)
    return draw


def against_random(out: Path) -> None:
    for seed in range(3):
        data = out / f"data-{seed}"
        data.mkdir(exist_ok=True)
        ase.io.write(
            data / "train.xyz", ase.io.read(shipped("data/copper_gold/train.xyz"), slice(4 * seed, 4 * seed + 4))
        )
        shutil.copy(shipped("data/copper_gold/test.xyz"), data)
        for name, selector in {"selected": select, "random": at_random(seed)}.items():
            loop = out / f"{name}-{seed}"
            if name == "random" and not loop.exists():  # the same first model, and so the same first dynamics
                later = shutil.ignore_patterns("*round-[12]*")
                shutil.copytree(out / f"selected-{seed}", loop, ignore=later)
            learn(data, loop, [*SMALL, *EMT_LOOP, "learn.rounds=2", f"seed={seed}"], selector)
            errors = ", ".join(f"{force_error(loop / f'round-{number}/run'):.0f}" for number in range(3))
            report(f"seed {seed}, {name}: test force RMSE by round {errors} meV/Å")


def distil(out: Path, data: str) -> None:
    mlip.train(data, *TEACHER, f"run_dir={out / 'teacher'}")
    teaching = ["learn.calculator=mlip.MLIPCalculator", f"learn.calculator_options.model={out / 'teacher'}"]
    exploring = ["learn.rounds=1", "learn.frames=200", "learn.steps=60", "learn.temperature=1500"]
    learn(Path(data), out / "student", [*STUDENT, "trainer.max_epochs=10", *teaching, *exploring])
    runs = {
        "teacher": out / "teacher",
        "DFT alone": out / "student/round-0/run",
        "student": out / "student/round-1/run",
    }
    # The student's epochs are longer, so it must also be compared with as many steps on the DFT frames.
    steps = (runs["student"] / "metrics.csv").read_text().splitlines()[-1].partition(",")[0]
    mlip.train(data, *STUDENT, f"trainer.max_steps={steps}", f"run_dir={out / 'longer'}")
    for name, run in (runs | {f"DFT alone, {steps} steps": out / "longer"}).items():
        errors = json.loads((run / "metrics.json").read_text())["test"]
        keys = "forces_mae", "forces_rmse", "energy_per_atom_rmse"
        report(f"{name}: " + ", ".join(f"{key} {1000 * errors[key]:.1f}" for key in keys))


def learn(data: Path, loop: Path, words: list[str], selector: Selector = select) -> None:
    config, others = split_learn_words(words)
    run_learning(compose([*others, f"run_dir={loop}"]).with_path(str(data)), config, selector)


def force_error(run: Path) -> float:
    return 1000 * json.loads((run / "metrics.json").read_text())["test"]["forces_rmse"]


def report(line: str) -> None:
    print(line, file=sys.__stdout__, flush=True)


if __name__ == "__main__":
    parts: dict[str, Callable[..., None]] = {"copies": copies, "random": against_random, "distil": distil}
    if len(sys.argv) < 3 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    mlip.keep_freed_memory()
    (folder := Path(sys.argv[2])).mkdir(parents=True, exist_ok=True)
    with (folder / "log").open("a") as log, contextlib.redirect_stdout(log):
        parts[sys.argv[1]](folder, *sys.argv[3:])
