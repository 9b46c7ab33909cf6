"""One model for several heads, charges and spins: trained, evaluated, used and fine-tuned."""

import csv
import json
import shutil

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import molecule

import mlip
from mlip.cli.main import main
from tests.fixtures.make import SETTINGS
from tests.ranks import ROOT
from tests.samples import conditioned_frames, difference, labelled, lone_atom, mixed_frames, train, weights
from tests.workflows.runs import signal_at
from tests.workflows.waters import waters

SMALL = ["model.layers=1", "trainer.precision=float64"]


def kinds(count, seed):
    return [
        *waters(count, seed, head="cheap"),
        *waters(count, seed, 0.5, 12.0, head="cheap", charge=1, spin=2),
        *waters(count, seed, -0.7, -2000.0, head="dear, <b>"),
    ]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    (folder / "data").mkdir()
    lone = [("H", 3.0, "cheap", 0, 2), ("H", 16.5, "cheap", 1, 1), ("H", -13.0, "dear, <b>", 0, 2)]
    lone = [lone_atom(symbol, energy, head=head, charge=q, spin=spin) for symbol, energy, head, q, spin in lone]
    ase.io.write(folder / "data/train.xyz", kinds(16, 0) + lone)
    ase.io.write(folder / "data/valid.xyz", kinds(3, 1))
    ase.io.write(folder / "data/test.xyz", kinds(3, 2))
    assert train(folder / "data", folder / "run", *SMALL, "trainer.max_steps=300", "optimizer.lr=0.03") == 0
    return folder / "run"


def errors(model, frames, head):
    """The largest, of the energy and of the forces."""
    found = mlip.load(model, "cpu", "float64").predict(frames, head=head)
    pairs = list(zip(found, frames, strict=True))
    return [
        max(np.abs(one[name] - atoms.calc.results[name]).max() for one, atoms in pairs) for name in ("energy", "forces")
    ]


def test_one_geometry_gets_the_labels_of_each_head_and_state(run):
    frames = kinds(3, 2)
    assert np.abs(frames[0].get_forces() - frames[3].get_forces()).max() > 2
    for head, own in (("cheap", frames[:6]), ("dear, <b>", frames[6:])):
        energy, forces = errors(run, own, head)
        assert energy < 0.1 and forces < 0.7


def test_the_log_the_tables_and_the_report_know_the_heads(run):
    log, metrics = (run / "train.log").read_text(), json.loads((run / "metrics.json").read_text())
    assert "Heads: cheap (32 training frames), dear, <b> (16" in log and "  dear, <b>: E " in log
    assert {name: one["frames"] for name, one in metrics.items()} == {"test": 9, "test/cheap": 6, "test/dear, <b>": 3}
    parts = [metrics[name]["forces_rmse"] ** 2 for name in ("test/cheap", "test/dear, <b>")]
    assert metrics["test"]["forces_rmse"] ** 2 == pytest.approx(np.average(parts, weights=[6, 3]))
    with (run / "metrics.csv").open() as file:
        *_, last = csv.DictReader(file)
    assert float(last["valid_forces_rmse/dear, <b>"]) not in (0, float(last["valid_forces_rmse/cheap"]))
    page = (run / "report.html").read_text("utf-8")
    assert "test/dear, &lt;b&gt;" in page and "dear, <b>" not in page and "Errors by charge and spin" in page
    assert mlip.evaluate(run, dtype="float64").errors == {name: pytest.approx(one) for name, one in metrics.items()}


def test_a_model_that_is_given_no_head_lists_them(run, tmp_path, capsys):
    model = mlip.load(run)
    assert (model.heads, model.states) == (("cheap", "dear, <b>"), ((0, 1), (1, 2)))
    for use in (model.calculator, lambda: model.predict(molecule("H2O")), lambda: mlip.MLIPCalculator(run, head="x")):
        with pytest.raises(mlip.UserError, match="cheap, dear, <b>"):
            use()
    ase.io.write(tmp_path / "plain.xyz", waters(3, 2, -0.7, -2000.0))
    words = ["evaluate", str(run), "--datadir", str(tmp_path / "plain.xyz"), "--output", str(tmp_path / "out")]
    assert main(words) == 2 and "choose one with --head NAME" in capsys.readouterr().err
    assert main([*words, "--head", "dear, <b>", "--checks", "--check-seconds", "0.5"]) == 0
    assert json.loads((tmp_path / "out/metrics.json").read_text())["plain"]["energy_rmse"] < 0.4
    assert "The checks are of the head dear, <b> alone" in capsys.readouterr().out


def test_the_calculator_notices_a_change_of_state_alone(run):
    atoms = molecule("H2O")
    atoms.calc = mlip.MLIPCalculator(run, head="cheap")
    neutral = atoms.get_potential_energy()
    atoms.info["charge"] = 1
    cation = atoms.get_potential_energy()
    assert 9 < cation - neutral < 13
    atoms.info = {"total_charge": 1, "multiplicity": 2}
    assert not atoms.calc.check_state(atoms)
    atoms.info["multiplicity"] = 1
    assert atoms.get_potential_energy() != cation
    for info in ({"charge": -1}, {"spin": 3}, {"charge": "one"}):
        atoms.info = info
        with pytest.raises(
            mlip.UserError, match=r"seen the states \(charge=0 spin=1\), \(charge=1 spin=2\)|one number"
        ):
            atoms.get_potential_energy()


def test_a_lone_atom_follows_its_head_and_its_charge(run, caplog):
    model = mlip.load(run)
    atoms = [Atoms("H"), Atoms("H", info={"charge": 1}), Atoms("H", cell=[20] * 3, pbc=True, info={"spin": 2})]
    assert [found["energy"] for found in model.predict(atoms, head="cheap")] == pytest.approx([3, 16.5, 3], abs=1e-12)
    assert model.predict(atoms[0], head="dear, <b>")["energy"] == -13
    assert not caplog.text


def test_data_of_one_state_and_head_gives_the_plain_model_which_refuses_another(tmp_path, caplog):
    for name, info in {"plain": {}, "tagged": {"head": "pbe", "charge": 1, "spin": 2}}.items():
        model = mlip.train(waters(12, 0, **info), f"run_dir={tmp_path / name}", "model.width=8", "trainer.max_steps=3")
    assert difference(weights(tmp_path / "plain"), weights(tmp_path / "tagged")) == 0
    caplog.clear()
    found = model.predict([molecule("H2O"), *waters(1, 0, charge=1)])
    assert not caplog.text
    assert model.predict(waters(1, 0), head="pbe")[0]["energy"] == pytest.approx(found[1]["energy"])
    with pytest.raises(mlip.UserError, match=r"has only seen the states \(charge=1 spin=2\)"):
        model.predict(waters(1, 0, charge=0))


@pytest.mark.slow
def test_a_dipole_is_learned_and_leaves_the_fit_as_it_is_unless_it_gets_a_weight(tmp_path):
    def trained(name, *overrides):
        frames = waters(24, 0)
        for atoms in frames if name != "plain" else ():
            atoms.info["dipole"] = np.array([-0.8, 0.4, 0.4]) @ atoms.positions
        settings = [f"run_dir={tmp_path / name}", "model.width=8", "trainer.max_steps=60", "optimizer.lr=0.03"]
        mlip.train(frames, *settings, *SMALL, *overrides)
        return {key: value for key, value in weights(tmp_path / name).items() if not key.startswith("readouts")}

    plain = trained("plain")
    assert difference(trained("aside"), plain) == 0
    assert difference(trained("weighted", "loss.dipole=1"), plain) > 1e-3
    assert json.loads((tmp_path / "aside/metrics.json").read_text())["test"]["dipole_rmse"] < 0.03
    assert "Dipole errors" in (tmp_path / "aside/report.html").read_text("utf-8")
    atoms = ase.io.read(tmp_path / "aside/predictions.xyz")
    atoms.calc = mlip.MLIPCalculator(tmp_path / "aside")
    np.testing.assert_allclose(atoms.get_dipole_moment(), atoms.info["MLIP_dipole"], atol=1e-5)
    np.testing.assert_allclose(atoms.get_charges(), [-0.8, 0.4, 0.4], atol=0.1)


def test_electrostatics_without_labels_is_refused(small_data, conditioned_data, tmp_path, capsys):
    assert train(small_data, tmp_path / "a", "model.electrostatics=true") == 2
    assert "Energies alone do not determine charges" in capsys.readouterr().err
    assert train(conditioned_data, tmp_path / "b", "model.electrostatics=true", "loss.charges=0", "loss.dipole=0") == 2


def test_a_committee_matches_its_members_heads_by_name(run, tmp_path):
    dear = waters(8, 0, -0.7, -2000.0, head="dear, <b>")
    first = mlip.train(dear, f"run_dir={tmp_path / 'a'}", "model.width=4", *STILL)
    other = mlip.train(waters(8, 0, head="cheap"), f"run_dir={tmp_path / 'b'}", f"init_from={first.path}", *STILL)
    assert other.heads == ("dear, <b>", "cheap")
    both, atoms = [mlip.load(run), other], molecule("H2O")
    with pytest.raises(mlip.UserError, match="no head named 'cheap'"):  # the first has only the other level of theory
        mlip.MLIPCalculator([*both, first], head="cheap")
    for head, members in zip(other.heads, ([*both, first], both), strict=True):
        each = [one.predict(atoms, head=head if one.heads[1:] else None)["energy"] for one in members]
        assert mlip.MLIPCalculator(members, head=head).get_potential_energy(atoms) == pytest.approx(np.mean(each))


STILL = ["trainer.max_steps=1", "optimizer.lr=1e-12", "trainer.precision=float64"]


def test_a_fine_tune_adds_a_head_that_starts_as_the_nearest_and_moves_no_other(run, tmp_path, caplog):
    new = [*waters(8, 3, -0.6, 500.0), labelled(molecule("NH3"), "energy", "forces")]
    mlip.train({"train": new}, f"run_dir={tmp_path}", f"init_from={run}", "data.head=exact", *STILL)
    assert "Adding the head exact, which starts as dear, <b>" in caplog.text
    old, tuned = (mlip.load(model, "cpu", "float64") for model in (run, tmp_path))
    assert tuned.heads == (*old.heads, "exact") and errors(tmp_path, new[:8], "exact")[0] < 0.5
    probes = [*kinds(1, 4), Atoms("H"), Atoms("H", info={"charge": 1})]
    for head in old.heads:
        for before, after in zip(old.predict(probes, head=head), tuned.predict(probes, head=head), strict=True):
            assert after["energy"] == pytest.approx(before["energy"], abs=1e-8)
            np.testing.assert_allclose(after["forces"], before["forces"], atol=1e-8)


@pytest.mark.parametrize("finetune", ["full", pytest.param("lora", marks=pytest.mark.slow)])
def test_a_new_charge_leaves_the_neutral_energies_in_place(finetune, tmp_path):
    source = mlip.train(waters(12, 0), f"run_dir={tmp_path / 'a'}", "model.width=8", *SMALL, "trainer.max_steps=20")
    ions = waters(8, 1, shift=12.0, charge=1, spin=2)
    tuned = mlip.train(ions, f"run_dir={tmp_path / 'b'}", f"init_from={source.path}", f"finetune={finetune}", *STILL)
    atoms = molecule("H2O")
    assert tuned.predict(atoms)["energy"] == pytest.approx(source.predict(atoms)["energy"], abs=1e-3)
    assert errors(tuned.path, ions, None)[0] < 1


def test_a_run_that_was_stopped_before_such_keys_were_read_cannot_begin_to_read_them(tmp_path, capsys):
    """tests/models/test_file.py shows that it ends as it would have."""
    fixture = ROOT / "tests/fixtures/format-2-with-keys"
    run = shutil.copytree(fixture / "run", tmp_path / "run")
    assert train(fixture / "data", run, *SETTINGS, "data.head_by=head") == 2
    assert "data.head_by: was none, now head" in capsys.readouterr().err
    assert train(fixture / "data", run, *SETTINGS) == 0
    assert mlip.load(run).heads == ("default",) and list(mlip.evaluate(run).errors) == ["test"]


def test_a_stopped_run_resumes_exactly_and_not_with_another_charge(tmp_path, monkeypatch, capsys):
    frames, data = conditioned_frames() + mixed_frames(3, 1), tmp_path / "train.xyz"
    ase.io.write(data, frames)
    settings = [*SMALL, "trainer.max_steps=6", "data.head_weights={b:2.5}"]
    assert train(data, tmp_path / "whole", *settings) == 0
    with monkeypatch.context() as patch:
        signal_at(patch, 3)
        assert train(data, tmp_path / "run", *settings) == 75
    frames[0].info["charge"] = 0
    ase.io.write(tmp_path / "train-changed.xyz", frames)
    assert train(tmp_path / "train-changed.xyz", tmp_path / "run", *settings) == 2
    assert "fingerprint of heads, charges and spins" in capsys.readouterr().err
    assert main(["train", f"run_dir={tmp_path / 'run'}"]) == 0
    assert difference(weights(tmp_path / "run"), weights(tmp_path / "whole")) == 0
