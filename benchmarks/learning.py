"""The figures of docs/performance.md. A run carries on in its folder OUT, and the logs go to OUT/log.

python -m benchmarks.learning metal OUT Cu 1800        from one primitive cell, against EMT's own properties
python -m benchmarks.learning alloy OUT                from cells of Cu and Au, against EMT's formation energies
python -m benchmarks.learning random OUT SEED          selected frames against random ones of the same dynamics
python -m benchmarks.learning distil OUT               SrTiO3 from SevenNet-0, which needs the extra sevennet
python -m benchmarks.learning copies OUT MODEL POOL    how many near-copies `mlip select` takes

Further words of the form KEY=VALUE go to `mlip learn`.
"""

import contextlib
import csv
import json
import shutil
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import ase.io
import numpy as np
from ase import Atoms, units
from ase.build import bulk, fcc111
from ase.calculators.emt import EMT
from ase.md.langevin import Langevin

import mlip
from mlip.cli.main import main
from mlip.config.learning import split_learn_words
from mlip.config.overrides import compose
from mlip.evaluation.properties.crystal import Crystal, at_rest
from mlip.evaluation.properties.defects import energy_per_atom, surface_energy, vacancy_energy
from mlip.evaluation.properties.elastic import elastic_tensor
from mlip.evaluation.properties.shapes import has_vacuum
from mlip.system.log import show_messages
from mlip.workflows.active_learning.choice import Selector
from mlip.workflows.active_learning.job import run_learning
from mlip.workflows.active_learning.selection import select

BY_EMT = "learn.calculator=ase.calculators.emt.EMT"
OVERRIDES = [word for word in sys.argv if "=" in word]


def metal(out: Path, symbol: str, kelvin: str) -> None:
    model = learn(out, [bulk(symbol)], BY_EMT, f"learn.temperature=[300,{kelvin}]")
    found, true = (metal_properties(symbol, calculator) for calculator in (model.calculator(), EMT()))
    report(", ".join(f"{name} {found[name]:.4g} ({found[name] / true[name] - 1:+.1%})" for name in true))
    report(f"liquid at {kelvin} K: {errors(model, liquid(out, symbol, float(kelvin)))}")


def metal_properties(symbol: str, calculator: Any) -> dict[str, float]:
    crystal = relaxed_crystal(bulk(symbol), calculator)
    elastic = elastic_tensor(crystal, calculator)
    found = {"volume": crystal.primitive.get_volume(), "B": elastic[:3, :3].mean()}
    found |= {"C11": elastic[0, 0], "C12": elastic[0, 1], "C44": elastic[3, 3]}
    return found | {
        "vacancy": vacancy_energy(crystal, calculator),
        "(111)": surface_energy(crystal, (1, 1, 1), calculator),
    }


def relaxed_crystal(atoms: Atoms, calculator: Any) -> Crystal:
    crystal = Crystal.of(atoms)
    crystal = crystal and at_rest(crystal, calculator)
    assert crystal
    return crystal


def liquid(out: Path, symbol: str, kelvin: float) -> list[Atoms]:
    """Return frames of 108 atoms that EMT has melted, with 15% more volume than the cold crystal."""
    atoms = bulk(symbol, cubic=True).repeat(3)
    atoms.set_cell(atoms.cell * 1.15 ** (1 / 3), scale_atoms=True)
    return trajectory(out / "liquid.xyz", atoms, EMT(), [2.5 * kelvin] * 5 + [kelvin] * 15, 5)[-10:]


def trajectory(file: Path, atoms: Atoms, calculator: Any, kelvins: list[float], fs: float) -> list[Atoms]:
    """Return a labelled frame after each 40 steps of the calculator's own dynamics. The `file` keeps them."""
    if not file.exists():
        atoms.calc, random, frames = calculator, np.random.default_rng(0), []
        for kelvin in kelvins:
            Langevin(atoms, fs * units.fs, temperature_K=kelvin, friction=0.01 / units.fs, fixcm=False, rng=random).run(
                40
            )
            frames.append(atoms.copy())
            frames[-1].info["energy"], frames[-1].arrays["forces"] = atoms.get_potential_energy(), atoms.get_forces()
        ase.io.write(file, frames)
    return ase.io.read(file, ":")


def errors(model: mlip.Model, frames: list[Atoms]) -> str:
    pairs = list(zip(model.predict(frames), frames, strict=True))
    forces = np.concatenate([found["forces"] - atoms.get_forces() for found, atoms in pairs])
    energies = np.array([(found["energy"] - atoms.get_potential_energy()) / len(atoms) for found, atoms in pairs])
    size = rms(np.concatenate([atoms.get_forces() for atoms in frames]))
    return f"force RMSE {rms(forces):.1f} of {size:.0f} meV/Å, energy RMSE {rms(energies):.1f} meV/atom"


def rms(values: np.ndarray) -> float:
    return 1000 * float(np.sqrt(np.mean(np.square(values))))


def alloy(out: Path) -> None:
    model = learn(out, [bulk("Cu"), bulk("Au")], BY_EMT)
    found, true = map(formation_energies, (model.calculator(), EMT()))
    report(", ".join(f"{name} {found[name]:.1f} (EMT {true[name]:.1f}) meV/atom" for name in true))
    labels = [atoms for file in out.glob("loop/data/*.traj") for atoms in ase.io.read(file, ":")]
    pressures = np.array([-one.get_stress()[:3].mean() / units.GPa for one in labels if not has_vacuum(one).any()])
    report(f"{np.sum(np.abs(pressures) < 5)} of {len(pressures)} bulk cells are within 5 GPa of zero")


def formation_energies(calculator: Any) -> dict[str, float]:
    energies = {}
    for gold in range(5):
        (atoms := bulk("Cu", a=3.6 + 0.12 * gold, cubic=True)).symbols[:gold] = "Au"
        energies[gold] = 1000 * energy_per_atom(relaxed_crystal(atoms, calculator).primitive, calculator)
    names = {1: "Cu3Au", 2: "CuAu", 3: "CuAu3"}
    return {name: energies[n] - (n * energies[4] + (4 - n) * energies[0]) / 4 for n, name in names.items()}


def against_random(out: Path, seed: str) -> None:
    """Compare on EMT's own dynamics of what the loop explores. Both loops share their first round and its model."""

    def at_random(model: mlip.Model, samples: Iterable[Atoms], count: int, is_thrifty: bool) -> list[Atoms]:
        pool = list(samples)
        return [pool[index] for index in random.choice(len(pool), count, replace=False)]

    random, tests = np.random.default_rng(int(seed)), {"liquid": liquid(out, "Cu", 1800)}
    starts = {"crystal": bulk("Cu", a=3.65, cubic=True).repeat(3)[1:], "slab": fcc111("Cu", (4, 4, 5), 3.63, 8)}
    for name, atoms in (starts | {"particle": Atoms(bulk("Cu", cubic=True).repeat(2), pbc=False)}).items():
        tests[name] = trajectory(out / f"{name}.xyz", atoms, EMT(), np.linspace(600, 1400, 12).tolist(), 5)[2:]
    words = BY_EMT, "learn.temperature=[300,1800]", "learn.tolerance=0", "learn.frames=8", "learn.rounds=4"
    for name, selector in {"selected": select, "random": at_random}.items():
        if name == "random" and not (out / name).exists():
            shutil.copytree(out / "selected", out / name, ignore=shutil.ignore_patterns("*round-[2-9]*"))
        model = learn(out / name, [bulk("Cu")], *words, f"seed={seed}", selector=selector)
        for test, frames in (tests | {"all": [atoms for some in tests.values() for atoms in some]}).items():
            report(f"seed {seed}, {name}, {test}: {errors(model, frames)}")


def distil(out: Path) -> None:
    from sevenn.calculator import SevenNetCalculator

    sites = [(0, 0, 0), (0.5, 0.5, 0.5), (0.5, 0.5, 0), (0.5, 0, 0.5), (0, 0.5, 0.5)]
    cell = Atoms("SrTiO3", scaled_positions=sites, cell=[3.94] * 3, pbc=True)
    words = "learn.calculator=sevenn.calculator.SevenNetCalculator", "learn.calculator_options.model=7net-0"
    model, teacher = learn(out, [cell], *words, "learn.temperature=[300,1200]"), SevenNetCalculator("7net-0")
    frames = trajectory(out / "dynamics.xyz", cell.repeat(2), teacher, [1000] * 10, 3)[2:]
    report(f"the teacher's dynamics at 1000 K: {errors(model, frames)}")
    speeds = []
    for calculator, steps in ((teacher, 4), (model.calculator(), 200)):
        (atoms := frames[-1].repeat(2)).calc = calculator
        (dynamics := Langevin(atoms, 2 * units.fs, temperature_K=1000, friction=0.01, fixcm=False)).run(2)
        began = time.perf_counter()
        dynamics.run(steps)
        speeds.append(1e6 * (time.perf_counter() - began) / steps / len(atoms))
    report(f"in ASE, µs an atom and step: teacher {speeds[0]:.0f}, student {speeds[1]:.1f}")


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


def learn(out: Path, structures: list[Atoms], *words: str, selector: Selector = select) -> mlip.Model:
    out.mkdir(exist_ok=True)
    ase.io.write(out / "start.xyz", structures)
    config, others = split_learn_words(["experiment=md", *words, *OVERRIDES, f"run_dir={out / 'loop'}"])
    began = time.monotonic()
    run_learning(compose(others).with_path(str(out / "start.xyz")), config, selector)
    status, minutes = json.loads((out / "loop/learn.json").read_text())["status"], (time.monotonic() - began) / 60
    rounds = list(csv.DictReader((out / "loop/rounds.csv").read_text().splitlines()))
    tests = ", ".join(f"{1000 * float(row['force_rmse']):.0f}" for row in rounds if row["force_rmse"])
    labels = sum(int(row["new_labels"]) for row in rounds)
    report(f"{status} with {labels} labels in {minutes:.1f} min; force RMSE on new frames {tests} meV/Å")
    return mlip.load(out / "loop")


def report(line: str) -> None:
    print(line, file=sys.__stdout__, flush=True)


if __name__ == "__main__":
    parts: dict[str, Callable[..., None]] = {"metal": metal, "alloy": alloy, "random": against_random}
    parts |= {"distil": distil, "copies": copies}
    if len(sys.argv) < 3 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    mlip.keep_freed_memory()
    show_messages()
    (folder := Path(sys.argv[2])).mkdir(parents=True, exist_ok=True)
    with (folder / "log").open("a") as log, contextlib.redirect_stdout(log):
        parts[sys.argv[1]](folder, *(word for word in sys.argv[3:] if "=" not in word))
