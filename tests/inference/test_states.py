"""A structure's charge and spin are read as in training, and those that the model never saw are refused."""

import dataclasses

import numpy as np
import pytest
from ase import Atoms
from ase.build import molecule
from ase.io import write

import mlip
from mlip.core.conditions import Conditions, State
from mlip.models.file.model_file import ModelFile, read_model
from mlip.models.potential import Potential
from tests.integrations.tiny import tiny_model
from tests.samples import TINY
from tests.workflows.waters import waters


def having_seen(folder, states, keys=None, **settings):
    """Return an untrained model whose file records these states, the keys that gave them, and `data.*` settings."""
    spec = read_model(tiny_model(folder / "model.safetensors")).spec
    spec = dataclasses.replace(spec, conditions=Conditions(("default",), tuple(map(State._make, states)))).completed()
    return mlip.Model(ModelFile(spec, Potential(spec).state_dict(), {"data": settings, "keys": keys or {}}))


def structure(formula, **info):
    atoms = molecule(formula)
    atoms.info = info
    return atoms


def state_of(model, formula, **info):
    return model.calculator().states.of_structure(structure(formula, **info), "it")


def test_the_key_that_training_used_is_read_everywhere(tmp_path):
    frames = waters(6, 0, q=0) + waters(6, 0, shift=12.0, q=1)
    model = mlip.train({"train": frames}, *TINY, f"run_dir={tmp_path}", "data.charge_key=q", "trainer.max_steps=1")
    neutral, cation = (found["energy"] for found in model.predict([frames[0], frames[6]]))
    assert cation - neutral == pytest.approx(12, abs=0.5)
    calculator, atoms = model.calculator(), frames[0].copy()
    for info, expected in ({"q": 0}, neutral), ({"q": 1}, cation), ({}, neutral), ({"charge": 1}, cation):
        atoms.info = info
        assert calculator.get_potential_energy(atoms) == pytest.approx(expected, abs=1e-4)


def test_spin_is_the_unpaired_electrons_if_it_was_in_training_and_the_electrons_allow_it(tmp_path):
    model = having_seen(tmp_path, [(0, 1), (0, 2), (0, 3)], unpaired_key="spin")
    assert [state_of(model, "O2", spin=spin).spin for spin in (0, 2, 1, 3)] == [1, 3, 1, 3]
    assert [state_of(model, "OH", spin=spin).spin for spin in (1, 2)] == [2, 2]
    assert model.calculator().states.of_structure(Atoms(info={"spin": 2}), "pair_style mlip").spin == 2


@pytest.mark.parametrize(
    ("states", "formula", "info"),
    [
        ([(0, 1)], "H2O", {"charge": 1}),
        ([(0, 1)], "H2O", {"charge": 1, "spin": "up"}),
        ([(0, 1)], "O2", {"spin": 3}),
        ([(1, 2)], "H2O", {"charge": 0}),
        ([(-1, 1), (1, 1)], "H2O", {"charge": 0}),
        ([(0, 1), (0, 3)], "OH", {"spin": 2}),
        ([(-0.3, 1), (0.4, 1)], "H2O", {"charge": 0.5}),
    ],
)
def test_a_state_that_was_never_seen_is_refused(states, formula, info, tmp_path):
    model, atoms = having_seen(tmp_path, states), structure(formula, **info)
    for use in (model.predict, model.calculator().get_forces, lambda atoms: mlip.evaluate(model, [atoms])):
        with pytest.raises(mlip.UserError, match="has only seen the states"):
            use(atoms)


def test_keys_that_mean_something_else_can_be_set_aside(tmp_path):
    model = having_seen(tmp_path, [(0, 1)])
    with pytest.raises(mlip.UserError) as refusal:
        mlip.evaluate(model, waters(3, 0, charge=2))
    mended = mlip.evaluate(model, waters(3, 0, charge=2), *str(refusal.value).split()[-2:])
    assert mended.errors == mlip.evaluate(model, waters(3, 0)).errors
    assert state_of(having_seen(tmp_path, [(0, 1)], charge_key="none"), "H2O", charge=2) == State()


def test_what_data_without_such_keys_implies_is_not_refused(tmp_path, caplog):
    model = having_seen(tmp_path, [(0, 1)])
    for formula, info in [
        ("H2O", {"charge": 0, "spin": 1}),
        ("H2O", {"charge": 0.0, "spin": 0}),
        ("O2", {"spin": "up", "magmom": 2.0}),
        ("O2", {"spin": np.ones(2)}),
        ("OH", {"multiplicity": 2}),
        ("O", {"spin": 3}),
    ]:
        assert model.predict(structure(formula, **info))["energy"] == model.predict(structure(formula))["energy"]
    assert "WARNING" not in caplog.text
    assert mlip.evaluate(model, [structure("OH", spin=2), structure("O", spin=3)]).errors["frames"]["frames"] == 2
    with pytest.raises(mlip.UserError, match="has only seen"):  # this data said that it had only singlets
        having_seen(tmp_path, [(0, 1)], {"spin": ["spin"]}).predict(structure("OH", spin=2))


def test_a_model_that_was_trained_on_a_spin_of_zero_keeps_it(tmp_path):
    assert state_of(having_seen(tmp_path, [(0, 0), (0, 2)]), "O2", spin=0) == State(0, 0)


@pytest.mark.parametrize("singlet", [0, 1])
def test_lammps_reads_a_spin_of_zero_as_a_structure_does(singlet, tmp_path):
    states = having_seen(tmp_path, [(0, singlet), (0, 3)]).calculator().states
    assert states.of_setting(None, 0, "pair_style mlip") == states.of_structure(structure("O2", spin=0), "it")


def test_fractional_charges_are_interpolated(tmp_path):
    assert state_of(having_seen(tmp_path, [(-0.3, 1), (0.4, 1)]), "H2O", charge=0.1) == State(0.1, 1)


def test_every_member_of_a_committee_must_have_seen_the_state(tmp_path):
    committee = mlip.MLIPCalculator([having_seen(tmp_path, states) for states in ([(0, 1), (1, 2)], [(0, 1)])])
    with pytest.raises(mlip.UserError, match="has only seen"):
        committee.get_forces(structure("H2O", charge=1))


def test_a_run_reports_on_its_own_test_frames_of_another_state_and_checks_none_of_them(tmp_path):
    (data := tmp_path / "data").mkdir()
    write(data / "train.xyz", waters(6, 0))
    write(data / "test.xyz", waters(2, 1) + waters(2, 2, shift=-5.0, charge=1, spin=2))
    mlip.train(data, *TINY, f"run_dir={tmp_path / 'run'}", "trainer.max_steps=1")
    evaluation = mlip.evaluate(tmp_path / "run", checks=True, check_seconds=0.2)
    (began,) = (text for _, text in evaluation.findings if text.startswith("Dynamics began at"))
    assert evaluation.errors["test"]["frames"] == 4 and ("frame 0" in began or "frame 1" in began)
