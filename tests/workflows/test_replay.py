"""A fine-tune that mixes old frames in."""

import csv
import json

import ase.io
import pytest

import mlip
from mlip.cli.main import main
from tests.data.samples import rekeyed
from tests.samples import difference, train, weights
from tests.workflows.alloys import alloys
from tests.workflows.runs import signal_at
from tests.workflows.waters import waters


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The old frames are under keys that need a setting, and the new ones are not."""
    folder = tmp_path_factory.mktemp("replay")
    (folder / "old").mkdir()
    for seed, name in enumerate(("train", "test")):
        ase.io.write(
            folder / f"old/{name}.xyz", rekeyed(alloys("Cu4", "Cu2Au2", "Au4", seed=seed), energy="U", forces="G")
        )
    settings = [
        "model.layers=1",
        "trainer.max_steps=150",
        "optimizer.lr=0.03",
        "data.energy_key=U",
        "data.forces_key=G",
    ]
    assert train(folder / "old", folder / "source", *settings) == 0
    ase.io.write(folder / "train.xyz", waters(14, 0))
    return folder


def tuning(folder, *overrides):
    return [f"init_from={folder / 'source'}", f"replay={folder / 'old'}", *overrides]


@pytest.mark.slow
def test_replay_keeps_what_a_fine_tune_forgets_and_reports_it(folder, tmp_path):
    def old_error(model):
        return mlip.evaluate(model, folder / "old/test.xyz", "data.energy_key=U", "data.forces_key=G").errors["test"]

    settings = tuning(folder, "trainer.max_steps=80", "optimizer.lr=0.02")
    assert train(folder / "train.xyz", tmp_path / "with", *settings) == 0
    assert train(folder / "train.xyz", tmp_path / "without", *settings, "replay=null") == 0
    kept, forgotten = old_error(tmp_path / "with"), old_error(tmp_path / "without")
    assert kept["forces_mae"] < 0.5 * forgotten["forces_mae"]

    metrics = json.loads((tmp_path / "with/metrics.json").read_text())
    assert metrics["replay"] == pytest.approx(kept, rel=1e-4) and list(metrics) == ["valid", "replay"]
    before, after = (tmp_path / "with/train.log").read_text().split("Errors of the best model")
    assert "\n  replay " in before.partition("Errors before fine-tuning")[2] and "\n  replay " in after
    assert "each epoch also has 13 of the 16 training frames" in before  # and none of the 18 test frames
    with (tmp_path / "with/metrics.csv").open() as file:
        assert all(float(row["valid_forces_rmse/replay"]) > 0 for row in csv.DictReader(file))


def test_another_zero_of_energy_is_refused_and_a_head_mends_it(folder, tmp_path, capsys):
    for zero in (-30, -0.5):
        ase.io.write(tmp_path / "train.xyz", alloys("Cu4", "Au4", seed=5, zeros={"Cu": zero, "Au": zero}))
        assert train(tmp_path / "train.xyz", tmp_path / "two", *tuning(folder, "trainer.max_steps=1")) == 2
        refusal = capsys.readouterr().err
        assert "eV/atom between the new frames and the replayed ones" in refusal
    mend = refusal.split()[-1]
    assert train(tmp_path / "train.xyz", tmp_path / "two", *tuning(folder, "trainer.max_steps=1", mend)) == 0
    assert mlip.load(tmp_path / "two").heads == ("default", "new")
    metrics = json.loads((tmp_path / "two/metrics.json").read_text())
    assert max(one["energy_per_atom_rmse"] for one in metrics.values()) < 0.05


def test_a_gap_on_frames_that_the_model_does_not_know_stays_with_it_as_a_caution(folder, tmp_path):
    frames = alloys("Cu4", "Au4", seed=5, zeros={"Cu": -0.5, "Au": -0.5})
    for atoms in frames:
        atoms.calc.results["forces"] *= 2
    ase.io.write(tmp_path / "train.xyz", frames)
    for steps in (1, 2):  # the second resumes
        assert train(tmp_path / "train.xyz", tmp_path / "run", *tuning(folder, f"trainer.max_steps={steps}")) == 0
        findings = json.loads((tmp_path / "run/verdict.json").read_text())["findings"]
        assert [one["level"] for one in findings if "replayed ones" in one["text"]] == ["caution"]


@pytest.mark.slow
def test_it_resumes_exactly_and_not_without_replay(folder, tmp_path, monkeypatch, capsys):
    data = folder / "train.xyz"
    settings = tuning(folder, "data.head=new", "trainer.max_steps=5", "trainer.precision=float64", "optimizer=adamw")
    settings.append("trainer.device=cpu")
    assert train(data, tmp_path / "whole", *settings) == 0
    with monkeypatch.context() as patch:
        signal_at(patch, 2)
        assert train(data, tmp_path / "run", *settings) == 75
    assert train(data, tmp_path / "run", *settings, "replay=null") == 2
    assert "replay fingerprint" in capsys.readouterr().err
    assert main(["train", f"run_dir={tmp_path / 'run'}", "trainer.device=cpu"]) == 0
    whole, resumed = (weights(tmp_path / name / "checkpoints/step-5") for name in ("whole", "run"))
    assert difference(resumed, whole) == 0


def test_mistakes_are_named(folder, tmp_path, capsys):
    data = folder / "train.xyz"
    for settings, message in (
        ([f"replay={folder / 'old'}"], "set init_from=MODEL"),
        (tuning(folder, f"replay={tmp_path / 'gone'}"), f"replay={tmp_path / 'gone'}: "),
        (tuning(folder, f"replay={data}"), "the starting model does not know H, O"),
    ):
        assert train(data, tmp_path / "run", *settings) == 2
        assert message in capsys.readouterr().err
