"""Calculators and results that are wrong, and what happens once they are corrected."""

import json
import shlex
import shutil

import ase.io
import numpy as np
import pytest
from ase.build import molecule

import mlip
from mlip.core.findings import Finding, Level, stored
from mlip.models.file.model_file import read_model
from mlip.workflows.active_learning.labelling import checks
from mlip.workflows.teaching.structures import with_labels
from tests.paths import FIXTURES
from tests.samples import labelled
from tests.workflows.active_learning.calculators import spoilt
from tests.workflows.active_learning.learning import Learning, without_reports

pytestmark = pytest.mark.usefixtures("quick")

MISTAKEN = "learn.calculator=tests.workflows.active_learning.calculators.Mistaken"
MISTAKES = {
    "gradients": ({"forces": -1}, "forces_sign"),
    "kcal/mol": ({"forces": 23.06, "energy": 23.06}, "forces_unit"),
    "Hartree": ({"forces": 1 / 51.42, "energy": 1 / 27.21}, "forces_unit"),
    "no forces": ({"forces": 0}, "forces_unit"),
    "pressure": ({"stress": -1}, "stress_sign"),
    "GPa": ({"stress": 160.2}, "stress_unit"),
    "offset": ({"zero": 0.3}, "energy_zero"),
}
ONLY_CONTROLS_SHOW = {"Bohr": ({"forces": 0.529}, "forces_unit"), "small offset": ({"zero": -0.1}, "energy_zero")}


def results(frames, **mistake):
    true = (labelled(atoms.copy(), "energy", "forces", "stress") for atoms in frames)
    return [with_labels(atoms, spoilt(atoms.calc.results, len(atoms), **mistake)) for atoms in true]


def hand_in(learning, number=1, name="results.xyz", **mistake):
    folder = learning.folder / f"round-{number}"
    ase.io.write(folder / "labelled" / name, results(ase.io.read(folder / "to_label.xyz", ":"), **mistake))


def assert_trained_on_true_labels(learning, number=1, count=4):
    frames = learning.new_frames(number)
    assert len(frames) == count and (learning.folder / f"round-{number}/run/metrics.json").exists()
    for atoms, true in zip(frames, results(frames), strict=True):
        for name, values in true.calc.results.items():
            np.testing.assert_allclose(atoms.calc.results[name], values, atol=1e-5)


def assert_stopped(learning, capsys, words):
    assert words in capsys.readouterr().err
    assert not (learning.folder / "round-1/run").exists()
    assert not (learning.folder / "data/train-round-1.traj").exists()


@pytest.fixture(scope="module")
def fair(begun, tmp_path_factory):
    """A loop that waits for labels, with a first model that has learnt something."""
    learning = Learning(begun.data, tmp_path_factory.mktemp("fair"))
    with without_reports():
        assert learning.by_hand("optimizer=soap", "trainer.max_steps=80", "trainer.validate_every=80") == 0
    return learning


@pytest.fixture
def waiting(fair, tmp_path):
    shutil.copytree(fair.folder, tmp_path / "loop")
    return Learning(fair.data, tmp_path)


def test_a_wrong_calculator_is_stopped_though_the_model_is_poor_and_counts_once_corrected(
    learning, monkeypatch, capsys
):
    for mistake, name in (MISTAKES | ONLY_CONTROLS_SHOW).values():  # each also corrects the one before
        monkeypatch.setenv("MISTAKES", json.dumps(mistake))
        assert learning.by_hand(MISTAKEN) == 2
        assert_stopped(learning, capsys, name)
    monkeypatch.setenv("MISTAKES", json.dumps({}))
    assert learning.by_hand(MISTAKEN) == 0
    assert_trained_on_true_labels(learning)


def test_a_calculator_that_repeats_its_first_result_is_stopped(learning, monkeypatch, capsys):
    monkeypatch.setenv("MISTAKES", json.dumps({"repeats": True}))
    assert learning.by_hand(MISTAKEN) == 2
    assert_stopped(learning, capsys, "repeat")
    monkeypatch.setenv("MISTAKES", json.dumps({}))
    assert learning.by_hand(MISTAKEN) == 0
    assert_trained_on_true_labels(learning)


@pytest.mark.slow
def test_labels_that_the_rounds_own_audit_refuses_are_replaced_too(learning, monkeypatch, capsys):
    monkeypatch.setenv("MISTAKES", json.dumps({"order": [0, 1, 2, 4, 3, 5]}))
    assert learning.by_hand(MISTAKEN, "learn.frames=20") == 2
    assert_stopped(learning, capsys, "stress_order")
    monkeypatch.setenv("MISTAKES", json.dumps({}))
    assert learning.by_hand(MISTAKEN, "learn.frames=20") == 0
    assert_trained_on_true_labels(learning, count=20)


def test_no_label_is_paid_for_once_a_model_has_proved_its_data_wrong(learning, capsys):
    model, proof = read_model(learning.folder), Finding(Level.FAIL, "yz and xz are swapped", name="stress_order")
    model.provenance["findings"] = [proof.to_json()]
    model.save(learning.folder / "round-0/run/model.safetensors")
    assert learning.run() == 2
    assert_stopped(learning, capsys, proof.text)
    assert not learning.paid()
    assert learning.run("data.accept=[stress_order]") == 0


def test_an_offset_is_mended_by_the_override_that_the_refusal_ends_with(learning, monkeypatch, capsys):
    monkeypatch.setenv("MISTAKES", json.dumps({"zero": 0.1}))
    assert learning.by_hand(MISTAKEN) == 2
    assert learning.by_hand(MISTAKEN, capsys.readouterr().err.split()[-1]) == 0
    assert_trained_on_true_labels(learning)


@pytest.mark.slow
def test_wrong_results_are_stopped_and_count_once_corrected(waiting, capsys):
    for mistake, name in MISTAKES.values():
        hand_in(waiting, **mistake)
        assert waiting.by_hand() == 2
        assert_stopped(waiting, capsys, name)
    frames = ase.io.read(waiting.folder / "round-1/to_label.xyz", ":")
    same = [
        with_labels(atoms, one.calc.results | {"energy": 1.0})
        for atoms, one in zip(frames, results(frames), strict=True)
    ]
    ase.io.write(waiting.folder / "round-1/labelled/results.xyz", same)
    assert waiting.by_hand() == 2
    assert_stopped(waiting, capsys, "repeated_result")
    hand_in(waiting)
    assert waiting.by_hand() == 0
    assert_trained_on_true_labels(waiting)


def test_results_in_other_signs_and_units_need_no_rewriting(waiting, capsys):
    hand_in(waiting, forces=-23.0605478, energy=23.0605478, stress=-160.21766208)
    units = "data.energy_unit={round-1:kcal/mol}", "data.stress_unit={round-1/labelled:GPa}"
    assert waiting.by_hand(*units) == 2
    mends = shlex.split(capsys.readouterr().err.splitlines()[-1])
    assert waiting.by_hand(*units, *mends) == 2  # only right forces show that the stress is wrong
    mends += shlex.split(capsys.readouterr().err.splitlines()[-1])
    assert waiting.by_hand(*units, *mends) == 0
    assert_trained_on_true_labels(waiting)


def test_labels_that_the_model_confirms_cost_no_further_calculation(waiting):
    frames = ase.io.read(waiting.folder / "data/train.traj", ":4")
    for atoms in frames:
        atoms.rattle(0.01)
    ase.io.write(waiting.folder / "round-1/.selected.traj", [atoms.copy() for atoms in frames])
    (waiting.folder / "round-1/to_label.xyz").unlink()
    assert waiting.run() == 0
    assert len(waiting.bill.read_text().split()) == 4


def test_what_was_accepted_stays_with_later_models_until_the_labels_are_corrected(waiting):
    def findings():
        return [(one.name, one.level) for one in stored(read_model(waiting.folder).provenance) if one.name]

    hand_in(waiting, zero=0.3)
    assert waiting.by_hand("data.accept=[energy_zero]") == 0
    assert findings() == [("energy_zero", Level.NOTE)]
    spoilt_model = (waiting.folder / "model.safetensors").read_bytes()
    hand_in(waiting)
    assert waiting.by_hand() == 0
    assert_trained_on_true_labels(waiting)
    assert findings() == [] and (waiting.folder / "model.safetensors").read_bytes() != spoilt_model


def test_a_calculator_that_differs_a_little_reaches_the_report_and_the_verdict(learning, quick, monkeypatch):
    quick.close()
    monkeypatch.setenv("MISTAKES", json.dumps({"forces": [2.0, 2.4, 1.6]}))
    assert learning.by_hand(MISTAKEN) == 0
    assert ("other_forces", Level.CAUTION) in [
        (one.name, one.level) for one in stored(read_model(learning.folder).provenance)
    ]
    for name in ("verdict.json", "report.html"):
        assert (
            "the force labels differ from those of your own frames"
            in (learning.folder / "round-1/run" / name).read_text()
        )


@pytest.mark.slow
def test_other_options_replace_the_labels_of_a_stopped_round_and_a_finished_one_can_be_redone(learning, capsys):
    zero = "learn.calculator_options.zero=0.01"
    assert learning.run("learn.calculator_options.faults={2:SIGTERM}", zero) == 75
    assert learning.run() == 0
    assert_trained_on_true_labels(learning)

    assert learning.run(zero, "learn.rounds=2") == 2
    assert f"move {learning.folder / 'round-1'} and any later rounds out" in capsys.readouterr().err
    shutil.rmtree(learning.folder / "round-1")
    assert learning.run(zero) == 0
    for atoms, true in zip(learning.new_frames(), results(learning.new_frames()), strict=True):
        shift = 0.01 * (len(atoms) + atoms.symbols.count("Au"))
        assert atoms.get_potential_energy() == pytest.approx(true.get_potential_energy() + shift)


@pytest.mark.slow
def test_a_late_result_counts_in_a_later_rounds_folder_and_strays_are_counted(waiting, capsys):
    first = results(ase.io.read(waiting.folder / "round-1/to_label.xyz", ":"))
    ase.io.write(waiting.folder / "round-1/labelled/some.xyz", first[:3])
    assert waiting.by_hand("learn.rounds=2") == 0
    ase.io.write(waiting.folder / "round-2/labelled/late.xyz", [first[3], *ase.io.read(waiting.data, ":2")])
    assert waiting.by_hand("learn.rounds=2") == 0
    assert "Round 2 of 2 waits for labels" in capsys.readouterr().out
    hand_in(waiting, 2)
    assert waiting.by_hand("learn.rounds=2") == 0
    assert_trained_on_true_labels(waiting, 2, count=5)
    assert "Passed over 2 results of no selected frame" in capsys.readouterr().err


def test_a_model_that_is_lost_on_the_new_frames_convicts_nobody(tmp_path):
    def rattled(stretch):
        frames = [molecule("H2O") for _ in range(4)]
        for seed, atoms in enumerate(frames):
            atoms.positions *= stretch
            atoms.rattle(0.03, seed)
        return [labelled(atoms, "energy", "forces") for atoms in frames]

    own = rattled(1.0)
    model = mlip.train(own, "model.width=8", "model.layers=1", "trainer.max_steps=25", f"run_dir={tmp_path}")
    offsets = []
    for stretch in (0.7, 0.85, 1.3, 1.6, 2.0):
        new = checks.Comparison(frames := rattled(stretch), model.predict(frames))
        judged = checks.by_model(new, checks.Comparison(own, model.predict(own)))
        assert max(one.level for one in judged.values()) in (Level.INCOMPLETE, Level.CAUTION)
        offsets.append(np.abs(new.energy_gaps).min())
    assert max(offsets) > 1


def test_a_loop_of_format_1_carries_on_with_its_split(tmp_path):
    shutil.copytree(FIXTURES / "loop-format-1", tmp_path, dirs_exist_ok=True)
    learning = Learning(tmp_path / "frames.xyz", tmp_path)
    before = read_model(learning.folder / "round-1/run").provenance
    for _ in range(2):  # the second time with the record that this release wrote
        assert learning.by_hand("learn.rounds=2", "learn.calculator=ase.calculators.emt.EMT") == 0
    assert_trained_on_true_labels(learning, 2)
    after = read_model(learning.folder).provenance
    assert after["frames"] == before["frames"] | {"train": before["frames"]["train"] + 4}
    assert after["fingerprints"]["test"] == before["fingerprints"]["test"]
    assert json.loads((learning.folder / "learn.json").read_text())["format_version"] == 2
