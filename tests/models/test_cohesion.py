"""A model binds its atoms about as nature does, unless the labels say otherwise."""

import numpy as np
import pytest
import torch
from ase import Atoms, units
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.lj import LennardJones
from ase.calculators.singlepoint import SinglePointCalculator

import mlip
from benchmarks import binding
from mlip.config.schema import build_section
from mlip.core import bonding
from mlip.core.periodic_table import LAST_ELEMENT
from mlip.graph.batch import build_batch
from mlip.inference.native.engine import NativeEngine
from mlip.models.file.model_file import read_model
from mlip.models.potential import Potential
from mlip.models.spec import ModelSpec
from tests.integrations.tiny import alloy, tiny_model

SMALL = "model.width=8", "model.layers=1", "data.batch_size=4", "trainer.precision=float64"
EMT_COHESION = 3.51  # eV, of copper


@pytest.mark.parametrize("kind", [binding.molecules, binding.compounds, binding.elements])
def test_the_term_alone_is_near_measured_energies_of_atomisation(kind):
    ratios = np.array(list(binding.ratios(kind(), cutoff=7.0).values()))
    assert abs(np.median(ratios) - 1) < 0.08 and np.mean(np.abs(ratios - 1) < 0.2) > 0.8


def test_every_pair_of_elements_attracts_smoothly_and_within_bounds():
    elements = tuple(range(1, LAST_ELEMENT + 1))
    potential = Potential(ModelSpec.new(build_section("model", {"model.width": 1}), elements), "float64")
    lengths = np.arange(0.5, 5.05, 0.05)
    batch = build_batch([Atoms("H2", [(0, 0, 0), (0, 0, length)]) for length in lengths], 5.1)
    partners = np.random.default_rng(0).permutation(elements)
    for pair in [*zip(elements, elements, strict=True), *zip(elements, partners, strict=True)]:
        batch.numbers.copy_(torch.tensor(pair).repeat(len(lengths)))
        depths = batch.sum_by_frame(potential.strength(batch)).numpy()
        forces = -np.diff(depths) / 0.05
        assert depths[-1] < 1e-12 < depths[0] < 13 and forces.min() >= 0 and forces.max() < 12, pair
        if not bonding.VALENCES[list(pair)].all():
            assert depths[0] < 0.5, pair


@pytest.mark.parametrize("cohesion", [True, False])
def test_the_native_engine_follows_autograd_from_the_crystal_to_parted_atoms(cohesion, tmp_path):
    file = read_model(tiny_model(tmp_path / "model.safetensors", name="tesseral", layers=1, cohesion=cohesion))
    file.tensors["binding_energies"].copy_(torch.tensor([-2.0, -3.0, -3.5, 0.0]))
    file.tensors.get("reach", torch.zeros(4))[1:3] = 2.0
    native, exact = (mlip.MLIPCalculator(file, device="cpu", dtype=dtype) for dtype in ("float32", "float64"))
    for scale in (0.8, 1.0, 1.15, 1.4):
        atoms = alloy()
        atoms.symbols[[0, 3]] = "HO"
        atoms.set_cell(scale * atoms.cell, scale_atoms=True)
        for name in ("energies", "forces", "stress"):
            np.testing.assert_allclose(native.get_property(name, atoms), exact.get_property(name, atoms), atol=2e-4)
    assert isinstance(native.engine, NativeEngine)


def crystals(calculator, symbol="Cu", a=3.6, scale=1.0):
    frames = []
    for seed in range(16):
        atoms = bulk(symbol, "fcc", a=a * (0.98 + 0.003 * seed), cubic=True)
        atoms.rattle(0.02 * a * (seed % 4) / 3, seed=seed)
        energy, forces = calculator.get_potential_energy(atoms), calculator.get_forces(atoms)
        atoms.calc = SinglePointCalculator(atoms, energy=scale * (energy - 7 * len(atoms)), forces=scale * forces)
        frames.append(atoms)
    return frames


def trained(frames, folder, *overrides, steps=3):
    return mlip.train({"train": frames}, f"run_dir={folder}", f"trainer.max_steps={steps}", *SMALL, *overrides)


def energy(model, atoms):
    return model.predict(atoms)["energy"] / len(atoms)


def test_a_model_of_bulk_frames_binds_its_dimer_and_its_crystal(tmp_path):
    model = trained(crystals(EMT()), tmp_path, steps=100)
    lone, lengths = energy(model, Atoms("Cu")), np.arange(1.5, 5.2, 0.05)
    assert lone - energy(model, bulk("Cu", a=3.59)) == pytest.approx(EMT_COHESION, rel=0.1)
    curve = np.array([2 * (energy(model, Atoms("Cu2", [(0, 0, 0), (0, 0, r)])) - lone) for r in lengths])
    well = curve.argmin()
    assert 1.8 < lengths[well] < 2.7 and 1 < -curve[well] < 3.5
    for outward in (curve[well::-1], curve[well:]):  # no second well holds as much as room temperature
        assert (np.maximum.accumulate(outward) - outward).max() < 0.025


def test_given_lone_atoms_are_exact_in_the_unit_of_the_data_and_set_the_depth(tmp_path):
    frames, lone = crystals(EMT(), scale=1 / units.Rydberg), -5.5  # so 1.5 eV above the crystal
    given = f"data.lone_atom_energies={{Cu:{lone / units.Rydberg},Xe:0}}"
    model = trained(frames, tmp_path, "data.energy_unit=Rydberg", given, steps=30)
    assert energy(model, Atoms("Cu")) == pytest.approx(lone, abs=1e-12)
    assert energy(model, bulk("Cu", a=3.59)) == pytest.approx(-7, abs=0.05)
    assert lone - 0.8 < energy(model, Atoms("Cu2", [(0, 0, 0), (0, 0, 2.4)])) < lone


@pytest.mark.parametrize(
    ("given", "message"),
    [("{Cuu:-3}", "Cuu is not an element"), ("{Cu:-900}", "those of data.lone_atom_energies.*another energy zero")],
)
def test_wrong_lone_atoms_are_refused(given, message, tmp_path):
    with pytest.raises(mlip.UserError, match=message):
        trained(crystals(EMT()), tmp_path, f"data.lone_atom_energies={given}")


def test_labels_win_where_an_element_is_nothing_like_itself(tmp_path):
    """This hydrogen is a noble gas, whose atoms are five bond lengths apart."""
    frames = crystals(LennardJones(sigma=3.0, epsilon=0.1, rc=5.0, smooth=True), "H", a=4.7)
    model = trained(frames, tmp_path, "data.accept=[length_unit]", steps=150)
    errors = [model.predict(atoms)["forces"] - atoms.get_forces() for atoms in frames]
    assert np.std(errors) < 0.15 * np.std([atoms.get_forces() for atoms in frames])


def test_the_term_exerts_hardly_a_force_inside_the_data(tmp_path):
    frames = crystals(EMT())
    trained(frames, tmp_path)
    potential = read_model(tmp_path).potential("float64")
    for parameter in potential.parameters():
        parameter.zero_()
    stretched = frames[3].copy()
    stretched.set_cell(1.3 * stretched.cell, scale_atoms=True)
    inside, outside = (potential(build_batch(some, 5.0))["stress"].abs().max() for some in (frames[:8], [stretched]))
    assert inside < 0.3 * outside


def test_a_fine_tune_binds_a_new_element_too(tmp_path):
    trained(crystals(EMT()), tmp_path / "old")
    model = trained(crystals(EMT(), "Pt", 3.92), tmp_path / "new", f"init_from={tmp_path / 'old'}")
    assert energy(model, Atoms("Pt")) - energy(model, bulk("Pt")) == pytest.approx(5.85, rel=0.1)
