"""Measure how a model binds its atoms outside its data: python -m benchmarks.physical RUN... [--steps N]

For molybdenum and silicon it gives the cohesive energy, the dimer's wells and the atoms that a hot particle loses. For
ethanol it gives what taking away each hydrogen costs. It uses ASE alone, and none of mlip's own checks.
"""

import argparse
import json

import numpy as np
from ase import Atoms, units
from ase.build import bulk, molecule
from ase.filters import FrechetCellFilter
from ase.md.langevin import Langevin
from ase.optimize import BFGS
from scipy.sparse.csgraph import connected_components

from mlip import MLIPCalculator

KELVIN = {"Mo": 2000, "Si": 1400}
PARTICLE = 169  # atoms


def crystal_at_rest(symbol: str, calculator: MLIPCalculator) -> Atoms:
    atoms = bulk(symbol)
    atoms.calc = calculator
    BFGS(FrechetCellFilter(atoms), logfile=None).run(fmax=1e-3, steps=100)
    return atoms


def lost_atoms(crystal: Atoms, bond: float, kelvin: float, steps: int) -> int:
    """Return how many atoms are apart from a spherical particle after so many steps of 3 fs."""
    block = crystal.repeat(12)
    distances = np.linalg.norm(block.positions - block.positions[len(block) // 2 + 78 * len(crystal)], axis=1)
    atoms = Atoms(block.numbers[:PARTICLE], block.positions[np.argsort(distances)[:PARTICLE]])
    atoms.calc, random = crystal.calc, np.random.default_rng(0)
    atoms.set_momenta(np.sqrt(2 * atoms.get_masses() * units.kB * kelvin)[:, None] * random.normal(size=(PARTICLE, 3)))
    Langevin(atoms, 3 * units.fs, temperature_K=kelvin, friction=0.005 / units.fs, fixcm=False, rng=random).run(steps)
    return PARTICLE - int(np.bincount(connected_components(atoms.get_all_distances() < 1.6 * bond)[1]).max())


def of_element(symbol: str, calculator: MLIPCalculator, steps: int) -> dict[str, object]:
    crystal, lone = crystal_at_rest(symbol, calculator), calculator.get_potential_energy(Atoms(symbol))
    bond = np.sort(crystal.repeat(3).get_distances(0, range(27 * len(crystal)), mic=True))[1]
    lengths = np.arange(0.4 * bond, 5.2, 0.02)
    dimers = (Atoms(2 * symbol, [(0, 0, 0), (0, 0, length)]) for length in lengths)
    curve = np.array([calculator.get_potential_energy(dimer) for dimer in dimers]) - 2 * lone
    wells = np.flatnonzero((curve[1:-1] < curve[:-2]) & (curve[1:-1] < curve[2:])) + 1
    return {
        "cohesive energy": round(lone - crystal.get_potential_energy() / len(crystal), 2),
        "wells (over the bond, eV)": [(round(lengths[n] / bond, 2), round(curve[n], 2)) for n in wells],
        "atoms lost": lost_atoms(crystal, bond, KELVIN[symbol], steps) if steps else None,
    }


def of_ethanol(calculator: MLIPCalculator) -> dict[str, object]:
    atoms = molecule("CH3CH2OH")
    atoms.calc = calculator
    BFGS(atoms, logfile=None).run(fmax=1e-3, steps=200)
    rest, curves = atoms.get_potential_energy(), []
    for hydrogen in np.flatnonzero(atoms.numbers == 1):
        bond = min(atoms.positions[hydrogen] - atoms.positions[atoms.numbers > 1], key=np.linalg.norm)
        curves.append([])
        for distance in np.arange(0.05, 7, 0.05):
            pulled = atoms.copy()
            pulled.positions[hydrogen] += distance * bond / np.linalg.norm(bond)
            curves[-1].append(calculator.get_potential_energy(pulled) - rest)
    costs = np.array(curves)
    return {
        "cost of each hydrogen": costs[:, -1].round(2).tolist(),
        "highest point": costs.max(1).round(2).tolist(),
        "lowest point": round(costs.min(), 3),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--steps", type=int, default=3000, help="of the hot particle; 0 leaves it out")
    arguments = parser.parse_args()
    for run in arguments.runs:
        calculator = MLIPCalculator(run)
        formula = Atoms(calculator.engine.capabilities.elements).get_chemical_formula()
        found = of_ethanol(calculator) if formula == "CHO" else of_element(formula, calculator, arguments.steps)
        print(run, json.dumps(found), flush=True)
