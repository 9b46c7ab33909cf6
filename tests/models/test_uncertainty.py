"""The fit of an uncertainty, its tensors in a model file, and what the interfaces give of it."""

import dataclasses
import math

import numpy as np
import pytest
import torch
from ase import Atoms
from safetensors.torch import load_file

import mlip
from mlip.core.registry import ARCHITECTURES
from mlip.models.file.model_file import read_model
from mlip.models.spec import ModelSpec
from mlip.models.uncertainty_fit import Errors, fit_uncertainty
from tests.integrations.tiny import alloy, tiny_model, with_uncertainty
from tests.models.files import write
from tests.paths import FIXTURES

SPEC = ModelSpec.new(ARCHITECTURES["schnet"].Arguments(width=4), (1, 8, 29))


def made_up(rng, atoms=10_000):
    """Of the first two elements, which lie far apart, with no labels."""
    species, frames = rng.integers(2, size=atoms), atoms // 10
    features = rng.normal(size=(atoms, 4)) @ np.triu(np.ones((4, 4))) + 50 * species[:, None]
    of_frames = np.full(frames, np.nan), np.zeros(frames, int), np.full(frames, 10)
    return Errors(features, rng.normal(size=(atoms, 3)), species, np.full(atoms, np.nan), *of_frames)


def test_the_fit_finds_a_known_law_from_noisy_errors_of_which_some_are_missing():
    rng = np.random.default_rng(0)
    training, held_out = made_up(rng), made_up(rng)
    law = {"powers": np.array([1.5, 0.6]), "scales": np.array([[0.1, 0.3, 0.2]]), "lengths": np.array([0.05])}
    true = dataclasses.replace(fit_uncertainty(SPEC, training.features, training.species, held_out), **law)
    means = true.of_atoms(held_out.features, held_out.forces, held_out.species, 0)
    held_out.force[:] = means * rng.gamma(3, 1 / 3, len(means))
    held_out.energy[:] = 0.05 * means.reshape(-1, 10).sum(1) * rng.exponential(size=len(held_out.energy))
    held_out.force[::7], held_out.energy[::5] = np.nan, np.nan
    found = fit_uncertainty(SPEC, training.features, training.species, held_out)
    for name, values in law.items():  # the third element has no atoms, and takes after the others
        np.testing.assert_allclose(getattr(found, name), values, rtol=0.15, err_msg=name)


def test_a_distance_counts_by_how_far_the_training_atoms_spread_that_way():
    training = made_up(np.random.default_rng(0))
    training.features[:, 1] /= 10
    found = fit_uncertainty(SPEC, training.features, training.species, training)
    probes = found.centers[0] + np.array([[0, 0, 0, 0], [0, 0, 0, 1], [0, 1, 0, 0]])
    center, along, across = found.signs(probes, np.zeros((3, 3)), np.zeros(3, int))[:, 0]
    assert max(center, along) < 0.5 and across > 4


def test_atoms_that_are_all_alike_and_fitted_exactly_give_one_that_can_be_used():
    features, species, zeros = np.ones((8, 4)), np.zeros(8, int), np.zeros((8, 3))
    errors = Errors(features, zeros, species, np.zeros(8), np.zeros(1), np.zeros(1, int), np.array([8]))
    found = fit_uncertainty(SPEC, features, species, errors)
    same, rounded, other = (found.of_atoms(features + change, zeros, species, 0)[0] for change in (0, 1e-7, 0.1))
    assert 0 < same <= rounded < 1.01 * same < other / 100
    assert fit_uncertainty(SPEC, features * math.nan, species, errors) is None


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("centers", lambda tensor: tensor[:1], "do not fit"),
        ("whitening", lambda tensor: tensor * math.nan, "whitening must .* no NaN"),
        ("whitening", torch.Tensor.float, "torch.float64"),
        ("scales", torch.neg, "scales must be above 0"),
        ("floors", torch.zeros_like, "floors must be above 0"),
        ("powers", lambda tensor: tensor + 100, "powers must be from 0 to 4"),
    ],
)
def test_a_damaged_one_is_refused(name, change, message, tmp_path):
    source, name = FIXTURES / "format-4/tesseral.safetensors", f"uncertainty.{name}"
    with pytest.raises(mlip.UserError, match=f"is damaged: .*{message}"):
        read_model(write(tmp_path / "bad.safetensors", source, tensors={name: change(load_file(source)[name])}))


@pytest.mark.parametrize("name", ARCHITECTURES.built_in)
def test_asking_for_it_changes_nothing_else_and_it_follows_the_atoms(name, tmp_path):
    mlip.load(with_uncertainty(tiny_model(tmp_path / "a", name=name))).save(tmp_path / "b")
    model, atoms = mlip.load(tmp_path / "b", "cpu", "float64"), alloy()
    turned = atoms[::-1]
    turned.rotate(40, (1, 2, 3), rotate_cell=True)
    _, found, of_turned, doubled = model.predict([Atoms("H"), atoms, turned, atoms * (2, 1, 1)], uncertainty=True)
    plain = model.predict(atoms)
    assert found.keys() - plain.keys() == {"forces_uncertainty", "energy_uncertainty"}
    np.testing.assert_allclose(found["forces"], plain["forces"], atol=1e-12)
    np.testing.assert_allclose(of_turned["forces_uncertainty"][::-1], found["forces_uncertainty"])
    assert doubled["energy_uncertainty"] == pytest.approx(2 * found["energy_uncertainty"])
    atoms.calc = model.calculator(uncertainty=True)
    np.testing.assert_allclose(atoms.calc.get_property("forces_uncertainty", atoms), found["forces_uncertainty"])
    atoms.write(tmp_path / "a.traj")  # ASE takes only the results that it knows
    atoms.write(tmp_path / "a.xyz")


def test_a_committee_gives_the_mean_of_its_members(tmp_path):
    paths = [with_uncertainty(tiny_model(tmp_path / str(n), n, elements=((29, 79), (79, 1, 29))[n])) for n in (0, 1)]
    each = [mlip.load(path).predict(alloy(), uncertainty=True)["forces_uncertainty"] for path in paths]
    found = mlip.MLIPCalculator(paths, uncertainty=True).get_property("forces_uncertainty", alloy())
    np.testing.assert_allclose(found, np.mean(each, 0), rtol=1e-5)
