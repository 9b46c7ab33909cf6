from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk, fcc111
from ase.calculators.emt import EMT
from ase.calculators.lj import LennardJones
from ase.calculators.morse import MorsePotential

from mlip.config.schema import DataConfig
from mlip.core.findings import Level
from mlip.preparation.prepare import prepare
from tests.audit.spoiling import PUBLIC, changed, needs_public_sets
from tests.data.samples import (
    CUTOFF,
    config,
    crystals,
    labelled,
    load,
    lone_atom,
    molecules,
    rekeyed,
    warnings_of,
    write,
)
from tests.paths import CASES, SHIPPED


@pytest.fixture(scope="module")
def copper():
    """Unrelated frames with real physics: each is strained and moved on its own."""
    random, frames = np.random.default_rng(0), []
    for seed in range(20):
        atoms = bulk("Cu", cubic=True, a=random.uniform(3.5, 3.7))
        atoms.rattle(0.1, seed=seed)
        atoms.translate(random.uniform(0, 3, 3))
        atoms.calc = EMT()
        frames.append(
            labelled(atoms, energy=atoms.get_potential_energy(), forces=atoms.get_forces(), stress=atoms.get_stress())
        )
    return frames


def computed(frames, calculator=EMT):
    for atoms in frames:
        atoms.calc, atoms.info = calculator(), {}
    labels = ["energy", "forces", "stress"] if frames[0].pbc.all() else ["energy", "forces"]
    return [labelled(atoms, **{label: atoms.calc.get_property(label, atoms) for label in labels}) for atoms in frames]


def cells(symbol, constants, rattles):
    frames = []
    for seed, (constant, rattle) in enumerate(np.broadcast(constants, rattles)):
        frames.append(bulk(symbol, "fcc", a=constant, cubic=True))
        frames[-1].rattle(rattle, seed=seed)
    return frames


def without(label, frames):
    return [labelled(a, **{name: value for name, value in a.calc.results.items() if name != label}) for a in frames]


def warnings(tmp_path, frames):
    return warnings_of(surveyed(write(tmp_path / "a.xyz", frames)))


def surveyed(path):
    return prepare(config(path, {}), CUTOFF)


def test_sound_data_gives_no_warning(tmp_path, copper):
    assert warnings(tmp_path, copper) == warnings(tmp_path, molecules(20)) == []


@pytest.mark.parametrize(
    ("factors", "mend"),
    [
        ({"stress": 1 / units.GPa}, "data.stress_unit=GPa"),
        ({"stress": -10 / units.GPa}, "data.stress_unit=kbar data.stress_sign=-1"),
        ({"stress": -(3.6**3)}, "data.stress_unit=eV data.stress_sign=-1"),
        ({"stress": units.Bohr**3 / units.Hartree}, "data.stress_unit=Hartree/Bohr3"),
        ({"forces": 1 / 27.2, "energy": 1 / 27.2, "stress": 1 / 27.2}, "data.energy_unit=Hartree"),
        ({"stress": -1}, "data.stress_sign=-1"),
        ({"forces": -1}, "data.forces_sign=-1"),
        ({"forces": 23.06, "energy": 23.06, "stress": 23.06}, "data.energy_unit=kcal/mol"),
    ],
)
def test_wrong_units_and_signs_in_a_few_unrelated_frames(tmp_path, copper, factors, mend):
    found = warnings(tmp_path, changed(copper, **factors))
    assert found and all(one.startswith("a.xyz: ") and one.endswith(f"To mend it, add: {mend}") for one in found)


@pytest.mark.parametrize(
    ("factors", "seen"),
    [
        ({"forces": -1}, "do -1 times the work that the energies show, so the forces look like gradients"),
        ({"forces": units.Bohr}, "do 0.529 times the work"),
        ({"energy": -1}, "the energies have the wrong sign"),
        ({"forces": 1 / 27.2, "energy": 1 / 27.2}, "looks like Hartree"),
        ({"length": 1 / units.Bohr, "forces": units.Bohr}, "data.length_unit=Bohr"),
    ],
)
def test_wrong_units_and_signs_along_a_trajectory(tmp_path, factors, seen):
    assert seen in warnings(tmp_path, changed(molecules(20), **factors))[0]


def test_gradients_in_rotated_molecules_whose_bonds_are_as_often_long_as_short(tmp_path):
    random, frames = np.random.default_rng(0), []
    for _ in range(20):
        stretch = random.normal(0, 0.03)
        atoms = Atoms("OHC", [[0, 0, 0], [0.97 + stretch, 0, 0], [-0.4, 1.4, 0]])
        forces = 45 * stretch * np.array([[1, 0, 0], [-1, 0, 0], [0, 0, 0]])
        rotation = np.linalg.qr(random.normal(size=(3, 3)))[0]
        atoms.positions = atoms.positions @ rotation
        frames.append(labelled(atoms, energy=22.5 * stretch**2, forces=forces @ rotation))
    assert warnings(tmp_path, frames) == []
    (warning,) = warnings(tmp_path, changed(frames, forces=-1))
    assert "look like gradients" in warning


def test_gradients_in_hartree_get_both_warnings(tmp_path):
    frames = changed(ase.io.read(SHIPPED / "methanol/test.xyz", ":"), energy=1 / 27.2, forces=-1 / 51.4)
    of_sign, of_unit, *_ = warnings(tmp_path, frames)
    assert "look like gradients" in of_sign and "looks like Hartree" in of_unit
    assert of_unit.endswith("data.energy_unit=Hartree data.forces_unit=Hartree/Bohr data.forces_sign=-1")


@pytest.mark.parametrize(
    ("factor", "by_work", "by_volume"),
    [(-1, "does -1 times the work", "falls as the volume grows"), (1 / units.GPa, "does 160 times", "stress_unit=GPa")],
)
def test_a_wrong_stress_in_perfect_crystals(tmp_path, factor, by_work, by_volume):
    frames = changed(computed(cells("Cu", np.linspace(3.5, 3.7, 12), 0)), stress=factor)
    assert by_work in warnings(tmp_path, frames)[0]
    assert by_volume in warnings(tmp_path, without("energy", frames))[0]


def test_only_the_wrong_file_is_named(tmp_path, copper):
    write(tmp_path / "right.xyz", computed(cells("Cu", 3.6, [0.11] * 20)))
    write(tmp_path / "wrong.xyz", changed(copper, stress=-1))
    (warning,) = warnings_of(surveyed(tmp_path))
    assert warning.startswith("wrong.xyz: ") and warning.endswith("'data.stress_sign={wrong.xyz:-1}'")


def nitrogen(lengths):
    dimers = [Atoms("N2", [[n, 0, 0], [n, 0, length]]) for n, length in enumerate(lengths)]
    return computed(dimers, lambda: MorsePotential(epsilon=9.9, r0=1.1, rho0=2.95, rcut1=5, rcut2=6))


def argon(frames):
    return computed(frames, lambda: LennardJones(sigma=3.4, epsilon=0.0104, rc=6, smooth=True))


SOUND = {
    "near equilibrium": lambda: computed(cells("Cu", 3.59, [0.01] * 12)),
    "compressed": lambda: computed(cells("Pt", 3.1, [0.05] * 10)),
    "stretched until soft": lambda: computed(cells("Cu", 3.97, [0.04] * 12)),
    "stretched until unstable": lambda: computed(cells("Pt", 4.45, [0.08] * 12)),
    "unstable, with no stress": lambda: without("stress", computed(cells("Cu", 4.15, [0.03] * 12))),
    "pulled apart": lambda: without("energy", computed(cells("Cu", np.linspace(4.1, 4.6, 12), 0))),
    "as far apart as in Bohr": lambda: computed(cells("Cu", np.linspace(5.45, 5.6, 10), 0.02)),
    "roomier when hotter": lambda: computed(cells("Cu", np.linspace(3.57, 3.63, 14), np.linspace(0.02, 0.25, 14))),
    "slabs": lambda: computed([fcc111("Pt", (1, 1, 3), vacuum=gap, periodic=True) for gap in np.linspace(4, 9, 12)]),
    "a breaking bond": lambda: nitrogen(np.linspace(1.4, 1.7, 14)),
    "a breaking bond, sampled unevenly": lambda: nitrogen([*np.linspace(1.42, 1.46, 12), 1.69, 1.7]),
    "solid argon": lambda: argon(cells("Ar", np.linspace(5.1, 5.4, 10), 0.08)),
    "crushed argon": lambda: argon(cells("Ar", 3.3, [0.03] * 10)),
}


@pytest.mark.parametrize("name", SOUND)
def test_sound_data_far_from_the_usual_gives_no_warning(tmp_path, name):
    assert warnings(tmp_path, SOUND[name]()) == []


@pytest.mark.parametrize("name", ["gradient", "hartree", "gpa"])
def test_the_size_of_labels_gives_no_warning(name):
    dataset = load(CASES / f"false_{name}_warning.xyz")
    assert warnings_of(dataset) == [] and not len(dataset.outliers.frames)


def test_lone_atoms_with_another_energy_zero(tmp_path):
    (warning,) = warnings_of(surveyed(CASES / "e0_other_zero.xyz"))
    assert "H, O lie 684.9 eV/atom above their lone atoms, such as e0_other_zero.xyz frame 12" in warning
    (warning,) = warnings(tmp_path, [*molecules(5), *(lone_atom(symbol, -1.0) for symbol in "CHO")])
    assert "below their lone atoms" in warning


@pytest.mark.parametrize(("symbol", "lone", "bound"), [("W", -4.5, -13.0), ("W", -2.0, -13.0), ("C", -1.3, -9.2)])
def test_true_lone_atoms_give_no_warning(tmp_path, symbol, lone, bound):
    frames = [labelled(bulk(symbol).repeat((n, 1, 1)), energy=bound * n * len(bulk(symbol))) for n in range(2, 6)]
    assert warnings(tmp_path, [*frames, lone_atom(symbol, lone)]) == []


def test_compression_explains_energies_above_the_lone_atoms(tmp_path):
    frames = computed(cells("Cu", 2.75, [0.01] * 3))
    assert frames[0].get_potential_energy() / 4 > 3.51 + 1
    assert warnings(tmp_path, [*frames, lone_atom("Cu", 3.51)]) == []


def test_each_head_has_its_own_energy_zero(tmp_path):
    frames = []
    for seed, (head, zero) in enumerate({"low": -100.0, "high": 0.0}.items()):
        own = [*molecules(5, seed, offset=6 * (zero - 4)), *(lone_atom(symbol, zero) for symbol in "CHO")]
        for atoms in own:
            atoms.info["head"] = head
        frames += own
    assert warnings(tmp_path, frames) == []


@pytest.mark.slow
@needs_public_sets
def test_no_public_set_is_refused_or_doubted():
    for folder in filter(Path.is_dir, PUBLIC.iterdir()):
        findings = prepare(DataConfig(path=str(folder)), 5.0).findings
        assert [one.name for one in findings if one.level > Level.NOTE] in ([], ["outliers"]), folder


def test_outliers_are_named_and_kept(tmp_path):
    frames = molecules(30)
    frames[7].calc.results["energy"] = 0.0
    frames[9].calc.results["forces"][0, 0] = 500.0
    dataset = load(write(tmp_path / "a.xyz", frames))
    assert "2 outliers" in warnings_of(dataset)[0]
    assert (
        "a.xyz frame 7: energy 500 eV/atom from the fit; a.xyz frame 9: a force of 500 eV/Å" in warnings_of(dataset)[0]
    )
    assert len(dataset.frames) == 30


def test_frames_in_both_train_and_test(tmp_path):
    frames = crystals(6)
    write(tmp_path / "train.xyz", frames[:4])
    write(tmp_path / "test.xyz", [frames[5], frames[3], frames[2]])
    (warning,) = warnings_of(load(tmp_path, accept=["shared_frames"]))
    assert warning.startswith("train and test share 2 frames, such as test.xyz frame 1")


def test_a_label_under_an_unknown_key_is_pointed_out(tmp_path):
    (warning,) = warnings(tmp_path, rekeyed(molecules(3), energy="energy", forces="my_forces"))
    assert "no key was taken for the forces, though it has my_forces" in warning


def test_different_keys_in_different_frames_are_pointed_out(tmp_path):
    (warning,) = warnings(tmp_path, molecules(3) + rekeyed(molecules(1, seed=1), energy="dft_energy"))
    assert "energy under different keys (energy, dft_energy)" in warning
