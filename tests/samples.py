"""Small data and models for tests."""

import ase.io
import numpy as np
from ase import Atoms
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from safetensors.torch import load_file

from mlip.cli.main import main

TINY = ["model.width=8", "model.cutoff=4.0", "data.batch_size=4", "trainer.compile=false"]


def labelled(atoms, *labels):
    atoms.calc = EMT()
    atoms.calc = SinglePointCalculator(atoms, **{label: atoms.calc.get_property(label, atoms) for label in labels})
    return atoms


def mixed_frames(count=14, seed=0, elements=("Cu", "Au")):
    """Crystals and clusters of unequal size; some lack a stress, forces or an energy, and one has no edges."""
    rng = np.random.default_rng(seed)
    frames = []
    for index in range(count):
        atoms = bulk("Cu", a=3.8).repeat((1 + index % 3, 2, 1 + index % 2))
        atoms.symbols = [elements[n % len(elements)] for n in rng.permutation(len(atoms))]
        atoms.rattle(0.1, rng=rng)
        labels = ["energy", "forces", "stress"]
        if index % 4 == 1:
            atoms.pbc, labels = False, ["energy", "forces"]
        elif index % 7 == 3:
            labels = ["forces"] if index % 2 else ["energy", "stress"]
        elif index == 6:
            atoms, labels = Atoms(elements[:1] * 2, [[0, 0, 0], [0, 0, 9]]), ["energy", "forces"]
        frames.append(labelled(atoms, *labels))
    return frames


def write_data(folder, **options):
    folder.mkdir(exist_ok=True)
    ase.io.write(folder / "train.xyz", mixed_frames(14, 0, **options))
    ase.io.write(folder / "valid.xyz", mixed_frames(3, 1, **options))
    ase.io.write(folder / "test.xyz", mixed_frames(3, 2, **options))
    return folder


def conditioned_frames(count=14, seed=0):
    """`mixed_frames` of two heads and two charges, with made-up shifts. Most have charges, and some a dipole."""
    frames = mixed_frames(count, seed)
    for index, atoms in enumerate(frames):
        head, charge = "ba"[index % 3 > 0], int(index % 5 in (0, 2))
        atoms.info |= {"head": head, "charge": charge, "spin": 1 + charge}
        results = atoms.calc.results
        results |= {name: values * (1.2 if head == "b" else 1) for name, values in results.items()}
        if "energy" in results:
            results["energy"] += 6.0 * charge - 40.0 * len(atoms) * (head == "b")
        charges = np.where(atoms.numbers == 29, 0.2, -0.2)
        charges += (charge - charges.sum()) / len(atoms)
        if index % 6 != 1:
            atoms.arrays["REF_charges"] = charges
        if not atoms.pbc.any():
            results["dipole"] = charges @ atoms.positions
    return frames


def lone_atom(symbol, energy, **info):
    atoms = Atoms(symbol, info=info)
    atoms.calc = SinglePointCalculator(atoms, energy=energy)
    return atoms


def write_conditioned_data(folder):
    folder.mkdir(exist_ok=True)
    lone = [lone_atom("Cu", 3.5, head="a", charge=0, spin=2), lone_atom("Cu", 11.2, head="a", charge=1, spin=1)]
    ase.io.write(folder / "train.xyz", [*conditioned_frames(14, 0), *lone, lone_atom("Cu", -35.8, head="b", spin=2)])
    ase.io.write(folder / "valid.xyz", conditioned_frames(3, 1))
    ase.io.write(folder / "test.xyz", conditioned_frames(3, 2))
    return folder


def arguments(data, run_dir, *overrides):
    return ["--datadir", str(data), f"run_dir={run_dir}", *TINY, *overrides]


def train(data, run_dir, *overrides):
    """In this process. Returns the exit status."""
    return main(["train", *arguments(data, run_dir, *overrides)])


def weights(folder):
    tensors = load_file(folder / "model.safetensors")
    return {name: tensor for name, tensor in tensors.items() if not name.startswith("uncertainty.")}


def difference(first, second):
    """The largest, between two mappings of names to tensors."""
    assert first.keys() == second.keys()
    return float(np.max([float((first[name].double() - second[name].double()).abs().max()) for name in first]))
