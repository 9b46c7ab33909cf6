"""The uncertainty that training, or `mlip calibrate`, leaves in a model file."""

import shutil

import ase.io
import numpy as np
import pytest
from ase.calculators.singlepoint import SinglePointCalculator

import mlip
from mlip.cli.main import main
from mlip.config.schema import DataConfig
from mlip.core.errors import Stopped
from mlip.models.file.model_file import read_model
from mlip.preparation.prepare import load_dataset
from mlip.workflows import calibration
from mlip.workflows.train import run
from tests.ranks import ROOT
from tests.samples import TINY, difference, labelled, mixed_frames, train, write_data

EXACT = ["trainer.max_steps=4", "trainer.precision=float64", "optimizer.lr=0.001"]


def fitted(path):
    return read_model(path).uncertainty.tensors()


@pytest.fixture(scope="module")
def trained(small_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    assert train(small_data, folder, *EXACT) == 0
    return folder


def test_the_mean_error_on_the_validation_frames_is_the_one_expected(tmp_path):
    frames = [labelled(atoms, "energy", "forces") for atoms in mixed_frames(20)]
    model = mlip.train({"train": frames[:12], "valid": frames[12:]}, *TINY, *EXACT, f"run_dir={tmp_path}")
    results = model.predict(frames[12:], uncertainty=True)
    pairs = zip(results, frames[12:], strict=True)
    errors = np.concatenate([np.linalg.norm(found["forces"] - atoms.get_forces(), axis=1) for found, atoms in pairs])
    assert np.concatenate([found["forces_uncertainty"] for found in results]).mean() == pytest.approx(errors.mean())
    figures = mlip.evaluate(model, frames[12:]).errors["frames"]
    assert figures["energy_per_atom_uncertainty_ratio"] == pytest.approx(1)


@pytest.mark.slow
def test_the_test_frames_have_no_say(trained, small_data, tmp_path):
    data = shutil.copytree(small_data, tmp_path / "data")
    ase.io.write(data / "test.xyz", mixed_frames(5, seed=9))
    assert train(data, tmp_path / "run", *EXACT) == 0
    assert difference(fitted(tmp_path / "run"), fitted(trained)) == 0


def test_a_run_that_is_stopped_before_it_gets_there_on_resuming(trained, small_data, tmp_path, monkeypatch):
    def stop(*_):
        raise Stopped("stopped")

    with monkeypatch.context() as patch:
        patch.setattr(run, "calibrate", stop)
        assert train(small_data, tmp_path, *EXACT) == 75
    assert read_model(tmp_path).uncertainty is None and not (tmp_path / "metrics.json").exists()
    assert train(small_data, tmp_path, *EXACT) == 0
    assert difference(fitted(tmp_path), fitted(trained)) == 0


@pytest.mark.slow
def test_a_finetune_gets_its_own_and_knows_the_replayed_frames(trained, small_data, tmp_path):
    data, old = write_data(tmp_path / "silver", elements=("Ag",)), mixed_frames(3, seed=2)
    means = {}
    for name, replay in {"alone": ["replay=null"], "replay": [f"replay={small_data}"]}.items():
        assert train(data, tmp_path / name, *EXACT, f"init_from={trained}", *replay) == 0
        assert read_model(tmp_path / name / "checkpoints/step-4/best.safetensors").uncertainty is None
        results = mlip.load(tmp_path / name).predict(old, uncertainty=True)
        means[name] = np.mean([found["forces_uncertainty"].mean() for found in results])
    assert means["alone"] > 3 * means["replay"]
    assert main(["calibrate", str(tmp_path / "replay"), "--output", str(tmp_path / "again")]) == 0
    assert difference(fitted(tmp_path / "again"), fitted(tmp_path / "replay")) == 0


@pytest.mark.parametrize("labels", [("energy", "forces"), ("energy",), ("forces",)])
def test_four_frames_give_one_that_rises_away_from_them(labels, tmp_path):
    frames = ase.io.read(ROOT / "data/copper_gold/train.xyz", ":4")
    for atoms in frames:
        atoms.calc = SinglePointCalculator(atoms, **{label: atoms.calc.results[label] for label in labels})
    model = mlip.train(frames, *TINY, "trainer.max_steps=5", f"run_dir={tmp_path}")
    assert "only a guess, since none was held out" in (tmp_path / "train.log").read_text()
    squeezed = frames[0].copy()
    squeezed.set_cell(0.8 * squeezed.cell, scale_atoms=True)
    seen, unseen = model.predict([frames[0], squeezed], uncertainty=True)
    assert 0 < 2 * seen["forces_uncertainty"].mean() < unseen["forces_uncertainty"].mean() < np.inf
    assert 0 < 2 * seen["energy_uncertainty"] < unseen["energy_uncertainty"] < np.inf


def test_a_sample_of_a_large_set_is_bounded_and_has_the_rare_element():
    structures = {"train": [*mixed_frames(60), *mixed_frames(3, elements=("Ag",))]}
    frames = load_dataset(DataConfig(path="", valid_fraction=0, test_fraction=0), 4.0, structures=structures).train
    chosen = calibration.sample(frames, 80)
    assert 60 < chosen.sizes.sum() <= 80 and chosen.composition()[:, [47]].sum() == frames.composition()[:, [47]].sum()


def test_the_command_gives_what_training_gave(trained, tmp_path):
    assert main(["calibrate", str(trained / "checkpoints/step-4/best.safetensors"), "--output", f"{tmp_path}/a"]) == 0
    assert difference(fitted(tmp_path / "a"), fitted(trained)) == 0


@pytest.mark.parametrize("name", ["format-1", "format-3"])
def test_an_older_file_says_how_to_get_one(name, tmp_path, capsys):
    folder, new = ROOT / "tests/fixtures" / name, tmp_path / "new.safetensors"
    old, probe = folder / "tesseral.safetensors", ase.io.read(folder / "probe.xyz")
    with pytest.raises(mlip.UserError, match=f"mlip calibrate {old} --output FILE"):
        mlip.MLIPCalculator(old, uncertainty=True)
    assert main(["calibrate", str(old), "--output", str(new)]) == 2
    assert "give it with --datadir" in capsys.readouterr().err
    assert main(["calibrate", str(old), "--output", str(new), "--datadir", str(folder / "data")]) == 0
    head = mlip.load(old).heads[0]
    found = mlip.load(new).predict(probe, head=head, uncertainty=True)
    assert (found["forces"] == mlip.load(old).predict(probe, head=head)["forces"]).all()
    assert (found["forces_uncertainty"] > 0).all()


def test_the_command_destroys_nothing_and_refuses_foreign_frames(trained, tmp_path, capsys):
    checkpoint, silver = trained / "checkpoints/step-4", write_data(tmp_path / "silver", elements=("Ag",))
    for words, message in [
        ([trained, "--output", trained / "config.yaml"], "exists"),
        ([checkpoint, "--output", checkpoint / "model.safetensors"], "part of a checkpoint"),
        ([trained, "--output", tmp_path / "a", "--datadir", silver], "has Ag, which the model does not know"),
    ]:
        assert main(["calibrate", *map(str, words)]) == 2
        assert message in capsys.readouterr().err
