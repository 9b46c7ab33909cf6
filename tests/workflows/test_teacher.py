"""A run whose teacher labels the structures that its data lacks."""

import shutil

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, molecule
from ase.calculators.emt import EMT

import mlip
from mlip.cli.main import main
from mlip.models.file.model_file import read_model
from mlip.workflows.teaching.probes import holds_together, probe
from tests.samples import difference, labelled, train, weights, write_conditioned_data
from tests.workflows.alloys import alloys
from tests.workflows.runs import signal_at
from tests.workflows.teachers import taught_by

pytestmark = pytest.mark.usefixtures("fit_only")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("taught") / "train.xyz"
    ase.io.write(path, alloys("Cu4", "Cu2Au2")[:7])
    return path


def taught(run):
    return [atoms for path in run.glob("teacher-*.traj") for atoms in ase.io.read(path, ":")]


def finding(run):
    (found,) = (one for one in read_model(run).provenance["findings"] if one["name"] == "teacher")
    return found


def test_probes_are_surfaces_clusters_and_broken_molecules_of_the_parents_formula():
    random, salt, ethanol = np.random.default_rng(0), bulk("NaCl", "rocksalt", a=5.6).repeat(2), molecule("CH3CH2OH")
    of_salt, of_ethanol = ([probe(parent, random) for _ in range(40)] for parent in (salt, ethanol))
    assert {atoms.get_chemical_formula(empirical=True) for atoms in of_salt} == {"ClNa"}
    surfaces = [atoms.get_volume() for atoms in of_salt if atoms.pbc.any()]
    assert surfaces and min(surfaces) > salt.get_volume()
    assert len({len(atoms) for atoms in of_salt if not atoms.pbc.any()}) > 5
    moved = {int((np.linalg.norm(atoms.positions - ethanol.positions, axis=1) > 0.3).sum()) for atoms in of_ethanol}
    assert {0, 1} < moved and {str(atoms.symbols) for atoms in of_ethanol} == {str(ethanol.symbols)}


def test_neither_dimers_nor_lone_atoms_are_asked_about():
    chain = [(0, 0, 0), (0, 0, 2.4), (0, 0, 4.8)]
    assert holds_together(Atoms("Cu3", chain))
    assert not holds_together(Atoms("Cu2", chain[:2])) and not holds_together(Atoms("Cu4", [*chain, (0, 0, 9)]))


def test_labels_are_on_the_users_zero_and_the_options_stay_out_of_the_model(data, tmp_path):
    assert train(data, tmp_path, *taught_by(zero=-1234.5), "trainer.max_steps=1") == 0
    frames = taught(tmp_path)
    assert len(frames) > 40 and f"{len(frames)} are trained on" in finding(tmp_path)["text"]
    for atoms in frames:
        assert atoms.get_potential_energy() == pytest.approx(EMT().get_potential_energy(atoms), abs=1e-4)
    assert b"1234.5" not in (tmp_path / "model.safetensors").read_bytes()


def test_a_cluster_of_another_composition_than_its_parent_gets_no_energy(tmp_path):
    frames = [bulk("Cu", cubic=True).repeat(2) for _ in range(3)]
    for seed, atoms in enumerate(frames):
        atoms.symbols[0] = "Au"
        atoms.rattle(0.08, seed=seed)
    ase.io.write(tmp_path / "train.xyz", [labelled(atoms, "energy", "forces") for atoms in frames])
    assert train(tmp_path / "train.xyz", tmp_path / "run", *taught_by(zero=-50), "trainer.max_steps=1") == 0
    assert {("energy" in one.calc.results, len(one) == 32) for one in taught(tmp_path / "run")} == {(1, 1), (0, 0)}


def test_each_head_and_state_gets_labels_on_its_own_zero(tmp_path):
    settings = *taught_by(), "trainer.max_steps=1"
    for _ in range(2):  # the second finds it finished
        assert train(write_conditioned_data(tmp_path / "data"), tmp_path / "run", *settings) == 0
    frames = taught(tmp_path / "run")
    assert {atoms.info["head"] for atoms in frames} == {"a", "b"}
    for atoms in (one for one in frames if "energy" in one.calc.results):
        zero = 6.0 * atoms.info["charge"] - 40.0 * len(atoms) * (atoms.info["head"] == "b")
        assert atoms.get_potential_energy() - zero == pytest.approx(
            EMT().get_potential_energy(atoms), abs=0.5 * len(atoms)
        )


def test_labels_that_cannot_be_trusted_are_dropped(data, tmp_path):
    assert train(data, tmp_path, *taught_by(of_clusters=-1, unknown="Au"), "trainer.max_steps=1") == 0
    frames = taught(tmp_path)
    assert frames and all(atoms.pbc.all() and set(atoms.symbols) == {"Cu"} for atoms in frames)
    assert "KeyError: 'Au'" in finding(tmp_path)["text"]


def test_a_teacher_that_gets_the_users_frames_wrong_changes_nothing_and_is_a_caution(data, tmp_path):
    assert train(data, tmp_path / "with", *taught_by(factor=2), "trainer.max_steps=2") == 0
    assert train(data, tmp_path / "without", "trainer.max_steps=2") == 0
    assert difference(weights(tmp_path / "with"), weights(tmp_path / "without")) == 0
    found = finding(tmp_path / "with")
    assert found["level"] == "caution" and "trusted on 0 of 6" in found["text"] and "is 100% of" in found["text"]


def test_a_resume_labels_nothing_again_and_equals_an_unbroken_run(data, tmp_path, monkeypatch, capsys):
    run, calls = tmp_path / "run", tmp_path / "calls"
    settings = [*taught_by(calls=calls), "trainer.max_steps=5"]
    signal_at(monkeypatch, 2)
    assert train(data, run, *settings) == 75
    calls.unlink()
    # As if a run had died before its first checkpoint.
    (tmp_path / "whole").mkdir()
    kept = shutil.move(next(run.glob("teacher-*.traj")), tmp_path / "whole")
    assert train(data, tmp_path / "whole", *settings) == 0
    assert train(data, run, *settings) == 2 and "teacher-" in capsys.readouterr().err
    shutil.copy(kept, run)
    assert train(data, run, *settings, "teacher.calculator_options.zero=1") == 2
    assert "teacher.calculator_options: was" in capsys.readouterr().err
    assert main(["train", f"run_dir={run}"]) == 0
    assert difference(*(weights(folder / "checkpoints/step-5") for folder in (run, tmp_path / "whole"))) == 0
    assert finding(run) == finding(tmp_path / "whole") and not calls.exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["teacher.calculator=no.such.Thing"], "teacher.calculator=no.such.Thing cannot be imported"),
        (taught_by(typo=1), "check teacher.calculator_options"),
        (["teacher.calculator_options={model:big}"], "needs a calculator"),
        ([*taught_by(), "teacher.calculator_options=big"], "allowed: {NAME:VALUE,...}"),
    ],
)
def test_mistakes_are_named(words, message, data, tmp_path, capsys):
    assert train(data, tmp_path, *words) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_teacher_lowers_the_error_on_clusters(data, tmp_path):
    random = np.random.default_rng(1)
    clusters = [labelled(probe(parent, random), "energy", "forces") for parent in 5 * alloys("Cu4", "Cu2Au2", seed=1)]
    errors = {}
    for name, words in {"with": taught_by(), "without": []}.items():
        assert train(data, tmp_path / name, *words, "model.layers=1", "trainer.max_steps=500") == 0
        errors[name] = mlip.evaluate(tmp_path / name, {"test": clusters}).errors["test"]
    for name, most in {"forces_mae": 0.9, "energy_per_atom_mae": 1.05}.items():  # the cohesion sets the energies
        assert errors["with"][name] < most * errors["without"][name]


@pytest.mark.slow
def test_sevennet_teaches_copper(tmp_path):
    pytest.importorskip("sevenn")
    ase.io.write(tmp_path / "train.xyz", alloys("Cu4")[:2])
    words = "teacher.calculator=sevenn.calculator.SevenNetCalculator", "teacher.calculator_options={model:7net-0}"
    assert train(tmp_path / "train.xyz", tmp_path / "run", *words, "trainer.max_steps=2") == 0
    assert "trusted on 2 of 2" in finding(tmp_path / "run")["text"]
    # The zero of SevenNet-0 is 4 eV/atom below EMT's.
    errors = [
        (one.get_potential_energy() - EMT().get_potential_energy(one)) / len(one) for one in taught(tmp_path / "run")
    ]
    assert len(errors) > 10 and np.abs(errors).max() < 1
