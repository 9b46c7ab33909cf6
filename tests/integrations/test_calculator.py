import copy
import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ase import Atoms
from ase.build import fcc111, molecule
from ase.calculators.calculator import PropertyNotImplementedError
from ase.calculators.fd import calculate_numerical_forces, calculate_numerical_stress
from ase.io import read

from mlip import MLIPCalculator, Model, evaluate
from mlip.core.errors import UserError
from mlip.graph.batch import build_batch
from mlip.graph.neighbors import SkinList, neighbor_pairs
from mlip.models.file.model_file import read_model
from tests.integrations.tiny import alloy, tiny_model


@pytest.fixture
def model(tmp_path):
    return tiny_model(tmp_path / "model.safetensors")


def test_forces_and_stress_are_derivatives_of_the_energy(model):
    atoms = alloy()
    atoms.calc = MLIPCalculator(model, dtype="float64")
    energy = atoms.get_potential_energy()
    assert type(energy) is float
    assert atoms.get_potential_energy(force_consistent=True) == energy
    assert atoms.get_potential_energies().sum() == pytest.approx(energy, abs=1e-9)
    assert np.abs(atoms.get_forces()).max() > 1e-3
    np.testing.assert_allclose(atoms.get_forces(), calculate_numerical_forces(atoms, 1e-4), atol=1e-6)
    np.testing.assert_allclose(atoms.get_stress(), calculate_numerical_stress(atoms, 1e-5), atol=1e-6)


def test_a_model_is_a_path_a_string_or_a_folder(model):
    energies = {MLIPCalculator(given).get_potential_energy(alloy()) for given in (model, str(model), model.parent)}
    assert len(energies) == 1


def test_a_molecule_has_no_stress_even_after_a_crystal(model):
    calculator = MLIPCalculator(model)
    calculator.get_stress(alloy())
    with pytest.raises(PropertyNotImplementedError):
        calculator.get_stress(molecule("H2O"))


def test_no_atoms_and_a_lone_atom(model):
    calculator = MLIPCalculator(model)
    assert calculator.get_potential_energy(Atoms()) == 0
    parted = Atoms("O2", [(0, 0, 0), (0, 0, 4.2)])  # beyond the cutoff, within the skin
    assert 2 * calculator.get_potential_energy(Atoms("O")) == pytest.approx(calculator.get_potential_energy(parted))
    assert not calculator.get_forces(Atoms("O")).any()


def test_mistakes_are_named(model):
    calculator = MLIPCalculator(model)
    calculator.get_forces(alloy())
    for _ in range(2):  # the second call must not find the alloy's results
        with pytest.raises(UserError, match="has C, which the model does not know; it knows H, O, Cu, Au"):
            calculator.get_forces(molecule("CH4"))
    with pytest.raises(UserError, match="allowed: 'float32', 'float64'"):
        MLIPCalculator(model, dtype="float16")
    with pytest.raises(UserError, match="allowed: auto, cpu"):
        MLIPCalculator(model, device="cuda:99")
    with pytest.raises(UserError, match="empty"):
        MLIPCalculator([])


def test_a_committee_gives_mean_and_spread_of_members_with_different_cutoffs(tmp_path):
    paths = [tiny_model(tmp_path / f"{seed}.safetensors", seed, cutoff=3.0 + seed) for seed in range(3)]
    members, committee = [MLIPCalculator(p, dtype="float64") for p in paths], MLIPCalculator(paths, dtype="float64")
    for calculator in (*members, committee):
        calculator.get_forces(alloy())
    for key in ("energy", "energies", "forces", "stress"):
        np.testing.assert_allclose(committee.results[key], np.mean([m.results[key] for m in members], 0), atol=1e-10)
    for key in ("energy", "forces"):
        spread = np.std([member.results[key] for member in members], 0)
        np.testing.assert_allclose(committee.results[f"{key}_std"], spread, atol=1e-10)
    assert "energy_std" not in members[0].results


def test_results_do_not_depend_on_what_came_before(model):
    calculator, potential = MLIPCalculator(model, dtype="float64"), read_model(model).potential("float64")
    atoms = alloy()
    changes = [
        lambda: atoms.rattle(0.05),
        lambda: atoms.set_cell(atoms.cell * 0.97, scale_atoms=True),
        lambda: atoms.set_cell(atoms.cell * 0.85),
        lambda: atoms.translate([9, 0, 0]),
        atoms.wrap,
        lambda: atoms.set_pbc([True, False, True]),
        lambda: atoms.set_atomic_numbers(atoms.numbers[::-1].copy()),
        atoms.pop,
        lambda: atoms.set_pbc(False),
    ]
    for change in changes:
        change()
        expected = potential(build_batch([atoms], potential.spec.cutoff))
        np.testing.assert_allclose(calculator.get_forces(atoms), expected["forces"], atol=1e-10)
        assert calculator.get_potential_energy(atoms) == pytest.approx(expected["energy"].item(), abs=1e-9)


@pytest.mark.parametrize("atoms", [alloy(), fcc111("Cu", (2, 2, 3)), molecule("C60")], ids=["crystal", "slab", "C60"])
def test_the_skin_list_is_reused_and_never_misses_a_pair(atoms):
    def as_set(edge_index, shifts):
        rows = np.column_stack([edge_index.T, shifts]).tolist()
        return {max((i, j, *shift), (j, i, *(-n for n in shift))) for i, j, *shift in rows}

    random, skin = np.random.default_rng(0), SkinList(4.0)
    positions, cell = atoms.get_positions(), atoms.cell.array.copy()
    for _ in range(80):
        strain = np.eye(3) * 0.999 + random.normal(0, 0.003, (3, 3))
        positions, cell = positions @ strain + random.normal(0, 0.015, positions.shape), cell @ strain
        assert as_set(*skin.pairs(positions, cell, atoms.pbc)) == as_set(
            *neighbor_pairs(positions, cell, atoms.pbc, 4.0)
        )
    assert 1 < skin.searches < 20


def test_ase_can_write_what_a_committee_computed(model, tmp_path):
    atoms = alloy()
    atoms.calc = MLIPCalculator([model, tiny_model(tmp_path / "other.safetensors", seed=1)])
    forces = atoms.get_forces()
    for name in ("out.traj", "out.xyz"):
        atoms.write(tmp_path / name)
        np.testing.assert_allclose(read(tmp_path / name).get_forces(), forces, atol=1e-7)


def test_results_that_are_not_finite_raise(model):
    file = read_model(model)
    overflowing = {name: t.double() * 1e300 if "readout" in name else t for name, t in file.tensors.items()}
    broken = Model(dataclasses.replace(file, tensors=overflowing))
    calculator = broken.calculator()
    for use in (broken.predict, broken.hessian, calculator.get_forces, calculator.get_forces):
        with pytest.raises(UserError, match="are not finite"):
            use(molecule("H2O"))
    assert not calculator.results


def test_members_with_different_energy_zeros_are_refused_at_the_first_element_that_shows_it(model, tmp_path):
    other = read_model(tiny_model(tmp_path / "other.safetensors", seed=1))
    other.tensors["reference_energies"][2:] += 2.5  # of Cu and Au
    committee = MLIPCalculator([model, other])
    committee.get_forces(molecule("H2O"))
    for use in (committee.get_forces, committee.get_forces, lambda atoms: evaluate([model, other], [atoms])):
        with pytest.raises(UserError, match=r"lie \+2\.\d+ eV/atom from .* different energy zeros"):
            use(alloy())


def test_members_whose_networks_make_up_for_their_reference_energies_are_a_committee(tmp_path):
    first, second = (read_model(tiny_model(tmp_path / name, name="tesseral", cohesion=False)) for name in "ab")
    second.tensors["reference_energies"] += 0.5
    second.tensors["backbone.pairs.offsets.weight"] -= 0.5 / second.spec.energy_scale
    committee = MLIPCalculator([first, second])
    committee.get_forces(alloy())
    assert committee.results["energy_std"] < 0.05


@pytest.mark.parametrize("options", [{}, {"name": "tesseral", "layers": 1}], ids=["network", "tables"])
def test_one_calculator_serves_several_threads_and_can_be_copied(options, tmp_path):
    calculator = MLIPCalculator(tiny_model(tmp_path / "model.safetensors", **options))
    structures = [alloy(seed) for seed in range(16)]
    expected = [calculator.get_potential_energy(atoms) for atoms in structures]
    (tmp_path / "model.safetensors").unlink()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(calculator.get_potential_energy, structures)) == pytest.approx(expected, abs=1e-4)
    for twin in (copy.copy(calculator), copy.deepcopy(calculator), pickle.loads(pickle.dumps(calculator))):
        assert [twin.get_potential_energy(atoms) for atoms in structures[:2]] == pytest.approx(expected[:2], abs=1e-4)
        assert type(twin.engine) is type(calculator.engine)
