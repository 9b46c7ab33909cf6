"""Charges that sum to the total, and their Coulomb energy."""

import numpy as np
import pytest
import torch
from ase import Atoms, units
from ase.build import bulk, molecule
from ase.calculators.fd import calculate_numerical_forces, calculate_numerical_stress

from mlip import MLIPCalculator, UserError
from mlip.core.conditions import Conditions, State
from mlip.graph.batch import build_batch
from mlip.integrations.model import Model
from mlip.models.architectures.schnet import SchNet
from mlip.models.file.model_file import ModelFile
from mlip.models.geometry import Geometry
from mlip.models.potential import Potential
from mlip.models.spec import ModelSpec, TermInputs
from mlip.models.terms.charges import Electrostatics
from tests.integrations.tiny import alloy

COULOMB = units.Hartree * units.Bohr
CUTOFF = 5.0


@pytest.fixture(scope="module")
def file():
    arguments = SchNet.Arguments(width=8, layers=1, cutoff=CUTOFF, electrostatics=True)
    conditions = Conditions(("default",), (State(-1, 1), State(0, 1), State(2, 1)))
    spec = ModelSpec.new(arguments, (1, 6, 8, 11, 17, 29, 79), outputs=("charges",), conditions=conditions)
    potential = Potential(spec, "float64")
    potential.readouts["charges"][2].weight.data *= 15
    return ModelFile(spec, potential.state_dict(), {})


def coulomb_energy(file, atoms, charges):
    batch, potential = build_batch([atoms], CUTOFF), file.potential("float64")
    geometry = Geometry(batch, potential.species_of_number[batch.numbers], CUTOFF, torch.float64)
    given = {"charges": torch.tensor(charges, dtype=torch.float64)}
    return Electrostatics()(TermInputs(file.spec, geometry, given), {})["energies"].sum().item()


def structures():
    crystal, slab, cluster = alloy(), alloy(1), molecule("CH3OH") + Atoms("Na", [(7, 2, 1)])
    slab.pbc = (True, False, True)
    return {"crystal": crystal, "slab": slab, "cluster": cluster}


@pytest.mark.parametrize("cubic", [True, False])
def test_fixed_charges_give_the_madelung_energy_of_rock_salt(cubic, file):
    atoms = bulk("NaCl", "rocksalt", a=5.64, cubic=cubic)
    atoms.rotate(37, (1, 2, 3), rotate_cell=True)
    atoms.positions += (0.3, -40.1, 0.17)
    energy = coulomb_energy(file, atoms, np.where(atoms.numbers == 11, 1, -1))
    assert -energy / (len(atoms) / 2) * 2.82 / COULOMB == pytest.approx(1.747565, abs=5e-5)


def test_and_that_of_a_single_layer_of_it(file):
    places = [(0, 0, 0), (1, 1, 0), (1, 0, 0), (0, 1, 0)]
    atoms = Atoms("Na2Cl2", 3.0 * np.array(places), cell=[6, 6, 0], pbc=(True, True, False))
    atoms.rotate(50, (1, 2, 3), rotate_cell=True)
    assert -coulomb_energy(file, atoms, [1, 1, -1, -1]) / 2 * 3 / COULOMB == pytest.approx(1.615543, abs=1e-5)


def test_two_sheets_of_charge_attract_as_a_capacitor_does(file):
    def energy(gap):
        return coulomb_energy(file, Atoms("NaCl", [(0, 0, 0), (1, 1, gap)], cell=[4, 4, 0], pbc=(1, 1, 0)), [1, -1])

    assert energy(25.0) - energy(10.0) == pytest.approx(2 * np.pi * COULOMB * 15 / 16, rel=1e-6)


def test_a_charged_cell_has_a_uniform_background(file):
    energy = coulomb_energy(file, Atoms("Na", cell=[9, 9, 9], pbc=True), [1])
    assert -2 * 9 * energy / COULOMB == pytest.approx(2.837297, abs=1e-4)  # Makov and Payne's constant


def test_a_pair_follows_coulombs_law_and_is_damped_when_close(file):
    for distance in (2.6, 4.9, 5.1, 80.0):
        pair = Atoms("NaCl", [(0, 0, 0), (0, 0, distance)])
        assert coulomb_energy(file, pair, [1, -1]) == pytest.approx(-COULOMB / distance, rel=1e-5)
    assert coulomb_energy(file, Atoms("NaCl", [(0, 0, 0), (0, 0, 0.02)]), [1, -1]) == pytest.approx(-COULOMB, rel=1e-3)


@pytest.mark.parametrize("charge", [-1, 0, 2])
def test_charges_sum_to_the_total_and_only_a_molecule_has_a_dipole(charge, file):
    frames = [*structures().values(), Atoms("Na")]
    for atoms in frames:
        atoms.info["charge"] = charge
    for atoms, found in zip(frames, Model(file, "cpu").predict(frames), strict=True):
        assert found["charges"].sum() == pytest.approx(charge, abs=1e-12)
        assert len(atoms) == 1 or found["charges"].std() > 0.02
        assert ("dipole" in found) == (not atoms.pbc.any())
        if "dipole" in found:
            np.testing.assert_allclose(found["dipole"], found["charges"] @ atoms.positions, atol=1e-12)


@pytest.mark.parametrize("name", structures())
def test_forces_and_stress_match_finite_differences(name, file):
    atoms = structures()[name]
    atoms.info["charge"] = 2
    atoms.calc = MLIPCalculator(file, device="cpu", dtype="float64")
    np.testing.assert_allclose(atoms.get_forces(), calculate_numerical_forces(atoms, 1e-5), atol=1e-6)
    if atoms.pbc.any():
        np.testing.assert_allclose(atoms.get_stress(), calculate_numerical_stress(atoms, 1e-6), atol=1e-7)


def test_the_hessian_has_the_long_range_part(file):
    atoms, model = alloy()[:3], Model(file, "cpu", "float64")
    ahead, behind = atoms.copy(), atoms.copy()
    ahead.positions[1, 2] += 1e-5
    behind.positions[1, 2] -= 1e-5
    forces = [found["forces"].ravel() for found in model.predict([behind, ahead])]
    np.testing.assert_allclose(model.hessian(atoms)[5], (forces[0] - forces[1]) / 2e-5, atol=1e-6)


def test_a_wire_is_refused(file):
    with pytest.raises(UserError, match="make a wire periodic in all three"):
        Model(file, "cpu").predict(Atoms("NaCl", [(0, 0, 0), (0, 0, 2.5)], cell=[0, 0, 5], pbc=(0, 0, 1)))
