"""What every architecture must satisfy. A new built-in one is tested here with no further step."""

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk, molecule
from ase.stress import voigt_6_to_full_3x3_stress
from scipy.spatial.transform import Rotation

from mlip.core.registry import ARCHITECTURES
from mlip.graph.batch import build_batch
from mlip.nn.lora import add_adapters, merge_adapters
from tests.models.potentials import CUTOFF, close, crystal, geometries, make, predict


@pytest.fixture(params=[*ARCHITECTURES.built_in, "tesseral-l1", "tesseral-l3"])
def name(request):
    return request.param


@pytest.fixture
def potential(name):
    return make(name)


def test_the_shipped_architectures_are_registered():
    assert {"tesseral", "painn", "schnet"} <= set(ARCHITECTURES.built_in)


@pytest.mark.parametrize("index", [0, 1, 3], ids=["crystal", "slab", "left-handed"])
def test_forces_and_stress_are_finite_differences_of_the_energy(potential, index):
    potential.reference_energies.zero_()
    atoms, step = geometries()[index], 1e-5

    def slope(change):
        pair = [atoms.copy(), atoms.copy()]
        change(pair[0], step), change(pair[1], -step)
        return float(-predict(potential, *pair)["energy"].diff() / (2 * step))

    def move(atom, axis):
        return lambda a, h: a.translate(h * np.outer(np.eye(len(a))[atom], np.eye(3)[axis]))

    def strain(i, j):
        unit = np.outer(np.eye(3)[i], np.eye(3)[j])
        return lambda a, h: a.set_cell(a.cell @ (np.eye(3) + h * (unit + unit.T) / 2), scale_atoms=True)

    result = predict(potential, atoms)
    assert result["forces"].abs().max() > 1e-3
    close(result["forces"], [[-slope(move(atom, axis)) for axis in range(3)] for atom in range(len(atoms))], 1e-6)
    voigt = [(0, 0), (1, 1), (2, 2), (1, 2), (0, 2), (0, 1)]
    close(result["stress"][0], [slope(strain(i, j)) / atoms.get_volume() for i, j in voigt], 1e-7)


@pytest.mark.parametrize(("sign", "with_adapters"), [(1, False), (-1, True)], ids=["rotation", "inversion, adapted"])
def test_rotation_and_inversion(potential, sign, with_adapters):
    if with_adapters:
        adapt(potential)
    matrix = sign * Rotation.random(rng=1).as_matrix()
    atoms, turned = crystal(), crystal()
    turned.set_cell(atoms.cell @ matrix.T, scale_atoms=True)
    before, after = predict(potential, atoms), predict(potential, turned)
    close(after["energies"], before["energies"])
    close(after["forces"], before["forces"].numpy() @ matrix.T)
    stresses = [voigt_6_to_full_3x3_stress(result["stress"][0].numpy()) for result in (before, after)]
    close(stresses[1], matrix @ stresses[0] @ matrix.T)


def test_translation_permutation_and_unwrapped_positions(potential):
    atoms, order = crystal(), [2, 0, 3, 1]
    moved = atoms[order]
    moved.translate([0.3, -7.1, 2.2])
    moved.positions[1] += np.array([40, -3, 7]) @ atoms.cell
    before, after = predict(potential, atoms), predict(potential, moved)
    close(after["energies"], before["energies"][order])
    close(after["forces"], before["forces"][order])
    close(after["stress"], before["stress"])


@pytest.mark.parametrize("atoms", [crystal(), bulk("Cu", a=3.5)], ids=["four atoms", "one atom"])
def test_a_small_cell_equals_its_supercell(potential, atoms):
    small, large = predict(potential, atoms), predict(potential, atoms.repeat((2, 3, 1)))
    close(large["energies"], small["energies"].repeat(6))
    close(large["forces"], small["forces"].repeat(6, 1))
    close(large["stress"], small["stress"])


def test_a_mixed_batch_equals_its_frames_one_by_one(potential):
    together = predict(potential, *geometries())
    alone = [potential(build_batch([atoms], CUTOFF)) for atoms in geometries()]
    for key, values in together.items():
        close(values, torch.cat([one[key] for one in alone]))
    assert together["stress"][4].abs().max() == 0  # the molecule


def test_smooth_where_a_neighbour_crosses_the_cutoff(potential):
    def at(distance):
        return Atoms("OHC", [[0, 0, 0], [-0.8, 0.6, 0], [distance, 0, 0]])

    inside, outside = predict(potential, at(CUTOFF - 1e-6)), predict(potential, at(CUTOFF + 1e-6))
    close(inside["energy"], outside["energy"], 1e-9)
    close(inside["forces"], outside["forces"], 1e-4)


def test_an_atom_with_no_neighbours_has_its_reference_energy_and_no_force(potential):
    result = predict(potential, molecule("H2O") + Atoms("CCu", [[20, 0, 0], [40, 0, 0]]))
    assert result["energies"][3] == potential.reference_energies[1]
    assert result["energies"][4].isfinite()  # copper's reference is not that of a lone atom
    assert result["forces"][3:].abs().max() == 0


@pytest.mark.parametrize("name", ARCHITECTURES.built_in)
def test_a_dense_cluster_keeps_every_neighbour(name):
    potential, cluster = make(name, layers=2), Atoms("H144", 0.45 * np.indices((6, 6, 4)).reshape(3, -1).T)
    assert build_batch([cluster], CUTOFF).edge_index.shape[1] == 144 * 143 // 2
    forward, backward = predict(potential, cluster), predict(potential, cluster[::-1])
    close(forward["energies"], backward["energies"].flip(0), 1e-7)  # a cap would drop other neighbours in each


def test_atoms_repel_at_short_range(potential):
    energies = predict(potential, *(Atoms("CO", [[0, 0, 0], [r, 0, 0]]) for r in (0.1, 0.3, 0.5, 1.3)))["energy"]
    assert (energies.diff() < 0).all()
    assert energies[2] - energies[-1] > 50


@pytest.mark.parametrize(("precision", "layers"), [("float32", 1), ("float64", 2), ("bf16", 3)])
def test_every_parameter_gets_a_gradient_from_forces_alone(name, precision, layers):
    potential = make(name, precision, layers).train()
    predict(potential, *geometries())["forces"].square().sum().backward()
    for key, parameter in potential.named_parameters():
        assert parameter.grad.isfinite().all(), key
        assert (parameter.grad.reshape(len(parameter), -1).abs().amax(1) > 0).all(), f"{key} has unused rows"


def test_a_batch_with_no_edges_gives_finite_gradients(potential):
    result = predict(potential.train(), Atoms("H"), Atoms("CO", [[0, 0, 0], [9, 0, 0]]))
    (result["energy"].sum() + result["forces"].sum()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in potential.parameters())


def test_float32_keeps_millielectronvolts_beside_a_huge_offset(name):
    atoms = bulk("Cu", a=3.6).repeat(2)
    atoms.rattle(0.1)
    atoms.translate([1000, 0, 0])
    exact, single = predict(make(name), atoms), predict(make(name, "float32"), atoms)
    close(single["energy"], exact["energy"], 1e-4)
    close(single["forces"], exact["forces"], 1e-4)


def adapt(potential):
    torch.manual_seed(0)
    add_adapters(potential, rank=2)
    for key, parameter in potential.named_parameters():
        if key.endswith("adapter.up"):
            parameter.data.normal_(0, 0.1)


def test_merged_adapters_give_the_same_ordinary_model(name):
    adapted, plain = make(name), make(name)
    before = predict(plain, crystal())["forces"]
    adapt(adapted)
    plain.load_state_dict(merge_adapters(adapted.state_dict()))
    close(predict(plain, crystal())["forces"], predict(adapted, crystal())["forces"])
    assert (predict(plain, crystal())["forces"] - before).abs().max() > 1e-4
