"""The calculator's heat flux, in the native engine and in torch."""

import dataclasses

import numpy as np
import pytest
import torch

import mlip
from mlip.graph.batch import build_batch
from mlip.models.file.model_file import read_model
from tests.integrations.tiny import alloy, tiny_model

CASES = [("tesseral", 1, "float32"), ("tesseral", 2, "float32"), ("tesseral", 3, "float32"), ("tesseral", 4, "float32")]
each_case = pytest.mark.parametrize(
    ("name", "layers", "dtype"), [*CASES, ("tesseral", 3, "float64"), ("painn", 2, "float32")]
)


def moving(atoms):
    atoms.set_velocities(np.random.default_rng(0).normal(0, 0.02, (len(atoms), 3)))
    return atoms


def by_autograd(path, atoms):
    """The sum over all i and j of (r_i - r_j) (dE_i/dr_j · v_j), with a backward pass for each i."""
    potential, positions = read_model(path).potential("float64"), torch.tensor(atoms.positions, requires_grad=True)
    batch = dataclasses.replace(build_batch([atoms], potential.spec.cutoff), positions=positions)
    slopes = [
        torch.autograd.grad(one, positions, retain_graph=True)[0] for one in potential(batch, {"energies"})["energies"]
    ]
    return np.einsum(
        "ija,ijb,jb->a", atoms.positions[:, None] - atoms.positions, np.array(slopes), atoms.get_velocities()
    )


def assert_close(found, expected):
    assert np.linalg.norm(found - expected) < 1e-4 * np.linalg.norm(expected)


@each_case
def test_it_is_that_by_autograd_on_a_cluster(name, layers, dtype, tmp_path):
    path, atoms = tiny_model(tmp_path / "a.safetensors", name=name, layers=layers), moving(alloy().repeat((2, 2, 1)))
    atoms.pbc, calculator = False, mlip.MLIPCalculator(path, device="cpu", dtype=dtype)
    assert_close(virial := calculator.get_property("virial_heat_flux", atoms), by_autograd(path, atoms))
    energies = calculator.get_potential_energies(atoms) + atoms.get_masses() * (atoms.get_velocities() ** 2).sum(1) / 2
    np.testing.assert_allclose(calculator.get_property("heat_flux", atoms), virial + energies @ atoms.get_velocities())
    atoms.set_velocities(-2 * atoms.get_velocities())  # of which ASE takes no notice
    assert_close(calculator.get_property("virial_heat_flux", atoms), -2 * virial)


@each_case
def test_a_cell_has_half_that_of_its_double_and_both_engines_agree(name, layers, dtype, tmp_path):
    path, atoms = tiny_model(tmp_path / "a.safetensors", name=name, layers=layers, cutoff=3.2), moving(alloy())
    atoms.positions[2] += 2 * atoms.cell[1]
    calculator, exact = (mlip.MLIPCalculator(path, device="cpu", dtype=one) for one in (dtype, "float64"))
    flux = calculator.get_property("virial_heat_flux", atoms)
    assert_close(calculator.get_property("virial_heat_flux", atoms.repeat((1, 2, 1))) / 2, flux)
    assert_close(flux, exact.get_property("virial_heat_flux", atoms))


def test_electrostatics_is_refused(tmp_path):
    calculator = mlip.MLIPCalculator(tiny_model(tmp_path / "a.safetensors", electrostatics=True), device="cpu")
    with pytest.raises(mlip.UserError, match="without electrostatics"):
        calculator.get_property("heat_flux", moving(alloy()))
