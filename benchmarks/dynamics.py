"""Does a model hold up in dynamics, and how fast is it?

    python -m benchmarks.dynamics MODEL

A silicon model: the lattice constant and bulk modulus of the diamond structure, and the time and memory of ASE
dynamics on 1,000 and 10,000 atoms. Any other model: 20 ps at 600 K and 5 ps of NVE dynamics from 300 K, both from
the most stable of its own test frames.
"""

import argparse
import math

import torch
from ase import units
from ase.build import bulk

from benchmarks.silicon_speed import SILICON, speed
from mlip import MLIPCalculator, keep_freed_memory
from mlip.config.schema import build_section
from mlip.evaluation.checks.dynamics import check_conservation, check_heating, timestep
from mlip.evaluation.checks.eos import fit_eos, volume_curve
from mlip.evaluation.checks.suite import starting_frames
from mlip.models.file.model_file import ModelFile, read_model
from mlip.parallel.world import World
from mlip.scoring.scores import score_sets
from mlip.workflows.evaluate.own_frames import own_sets, recorded_settings


def stability(model: ModelFile, calculator: MLIPCalculator) -> None:
    config, engine = build_section("data", recorded_settings(model)), calculator.engine
    sets = own_sets(model, config, engine.capabilities.reach.cutoff, engine.capabilities.conditions).sets
    origin, start = next(
        starting_frames(calculator, score_sets(engine, sets, World(device=engine.capabilities.device), 1000))
    )
    step = timestep(start) / units.fs
    print(f"From {origin}, {start.get_chemical_formula()}, in steps of {step:g} fs")
    for check, femtoseconds in ((check_conservation, 5_000), (check_heating, 20_000)):
        atoms = start.copy()
        atoms.calc = calculator
        print(check(atoms, round(femtoseconds / step), math.inf)[0].text, flush=True)


def lattice(calculator: MLIPCalculator) -> None:
    atoms = bulk("Si", a=SILICON, cubic=True)
    atoms.calc = calculator
    if state := fit_eos(volume_curve(atoms, math.inf)[0]):
        length = (len(atoms) * state.volume) ** (1 / 3)
        print(
            f"Lattice constant {length:.4f} Å ({length / SILICON - 1:+.2%}), bulk modulus {state.bulk_modulus:.1f} GPa"
        )
    else:
        print("The equation of state has no single minimum")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()
    keep_freed_memory()
    model = read_model(options.model)
    calculator = MLIPCalculator(model, device=options.device, compile=options.compile)
    device, threads = calculator.engine.capabilities.device, torch.get_num_threads()
    print(f"{model.spec.arguments.name}, width {model.spec.width}, on {device} with {threads} thread(s)")
    if model.spec.elements == (14,):
        lattice(calculator)
        small, large = speed(calculator, (5, 5, 5), 50), speed(calculator, (10, 5, 25), 15)
        print(f"Ten times the atoms take {large / small:.1f} times as long")
    else:
        stability(model, calculator)


if __name__ == "__main__":
    main()
