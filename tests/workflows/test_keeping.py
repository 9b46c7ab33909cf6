"""A fine-tune keeps what its model knew, with no frames named for replay."""

import json
import shutil

import ase.io
import numpy as np
import pytest

import mlip
from mlip.cli.main import main
from mlip.models.file.model_file import read_model
from tests.samples import difference, train, weights
from tests.workflows.alloys import alloys
from tests.workflows.fit_only import left_out
from tests.workflows.runs import signal_at


@pytest.fixture(autouse=True)
def few_structures(monkeypatch):
    monkeypatch.setattr("mlip.workflows.train.keeping.ASKED", 24)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Return a folder with a `source` that has learnt the frames in `old`, and new frames that it gets wrong."""
    folder = tmp_path_factory.mktemp("keeping")
    (folder / "old").mkdir()
    for seed, name in enumerate(("train", "valid", "test")):
        ase.io.write(folder / f"old/{name}.xyz", alloys("Cu4", "Au4", seed=seed))
    settings = "model.layers=1", "trainer.max_steps=100", "trainer.validate_every=50", "optimizer.lr=0.03"
    with left_out("audit", "report"):
        assert train(folder / "old", folder / "source", *settings) == 0
    ase.io.write(folder / "train.xyz", alloys("Cu2Au2"))
    return folder


def tune(folder, run, *overrides, data=None):
    return train(data or folder / "train.xyz", run, f"init_from={folder / 'source'}", *overrides)


def note(run):
    (text,) = (one["text"] for one in read_model(run).provenance["findings"] if one["name"] == "replay")
    return text


def energy_error(model, path):
    frames = ase.io.read(path, ":")
    pairs = zip(mlip.load(model).predict(frames), frames, strict=True)
    return np.mean([abs(found["energy"] - atoms.get_potential_energy()) for found, atoms in pairs])


@pytest.mark.slow
def test_by_default_it_learns_new_energies_keeps_the_old_ones_and_reports_both(folder, tmp_path):
    settings = "trainer.max_steps=100", "trainer.validate_every=100"
    with left_out("calibrate", "audit"):
        assert tune(folder, tmp_path / "with", *settings) == 0
    with left_out():
        assert tune(folder, tmp_path / "without", *settings, "replay=null") == 0
    old, new = folder / "old/test.xyz", folder / "train.xyz"
    assert energy_error(tmp_path / "with", new) < 0.5 * energy_error(folder / "source", new)
    assert energy_error(tmp_path / "with", old) < 0.5 * energy_error(tmp_path / "without", old)
    metrics = json.loads((tmp_path / "with/metrics.json").read_text())
    assert metrics["replay"]["energy_mae"] == pytest.approx(energy_error(tmp_path / "with", old), rel=1e-3)
    assert "replays 36 of its own frames" in note(tmp_path / "with") and "valid" in metrics


def test_without_its_data_the_model_is_its_own_teacher_and_a_resume_needs_neither(
    folder, fit_only, tmp_path, monkeypatch
):
    source, model = tmp_path / "source.safetensors", read_model(folder / "source")
    model.provenance["data"]["path"] = str(tmp_path / "gone")
    model.save(source)
    ase.io.write(data := tmp_path / "train.xyz", alloys("Cu4", "Au4", "Cu3Au", seed=3)[:6])
    settings = f"init_from={source}", "trainer.max_steps=4"
    assert train(data, tmp_path / "whole", *settings) == 0
    assert "replays 0 of its own frames" in note(tmp_path / "whole")
    made = ase.io.read(next(tmp_path.glob("whole/replay-*.traj")), ":")
    assert 0 < len(made) < 24
    assert made[0].get_forces() == pytest.approx(mlip.load(source).predict(made[0])["forces"], abs=1e-5)

    signal_at(monkeypatch, 2)
    assert train(data, tmp_path / "run", *settings) == 75
    source.unlink()
    assert main(["train", f"run_dir={tmp_path / 'run'}"]) == 0
    assert difference(*(weights(tmp_path / name / "checkpoints/step-4") for name in ("run", "whole"))) == 0
    assert note(tmp_path / "run") == note(tmp_path / "whole")


def test_another_level_of_theory_is_not_held_back_unless_it_gets_a_head(folder, fit_only, tmp_path):
    ase.io.write(data := tmp_path / "train.xyz", alloys("Cu4", "Au4", seed=5, zeros={"Cu": -30, "Au": -30}))
    assert tune(folder, tmp_path / "one", "trainer.max_steps=1", data=data) == 0
    assert "may forget, since the new frames move its energies by 30 eV/atom" in note(tmp_path / "one")
    assert not list(tmp_path.glob("one/*.traj")) and energy_error(tmp_path / "one", data) < 0.5
    assert tune(folder, tmp_path / "two", "trainer.max_steps=1", note(tmp_path / "one").split()[-1], data=data) == 0
    assert "replays 36" in note(tmp_path / "two") and mlip.load(tmp_path / "two").heads[1] == "new"


def test_a_small_offset_on_frames_that_the_model_knows_is_another_zero(folder, fit_only, tmp_path):
    ase.io.write(data := tmp_path / "train.xyz", alloys("Cu4", "Au4", seed=5, zeros={"Cu": 0.15, "Au": 0.15}))
    assert tune(folder, tmp_path / "run", "trainer.max_steps=1", data=data) == 0
    assert "may forget" in note(tmp_path / "run") and energy_error(tmp_path / "run", data) < 4 * 0.02


def test_an_old_frame_that_has_new_labels_is_not_replayed(folder, fit_only, tmp_path):
    shutil.copytree(folder / "old", data := tmp_path / "data")
    ase.io.write(data / "train.xyz", alloys("Cu4", "Au4", zeros={"Cu": 0.01})[:5])
    assert tune(folder, tmp_path / "run", "trainer.max_steps=1", data=data) == 0
    assert "replays 7 of its own frames" in note(tmp_path / "run")


def test_the_users_settings_win_over_those_that_it_would_choose(folder, fit_only, tmp_path):
    def settings(name, *overrides):
        assert tune(folder, tmp_path / name, "trainer.max_steps=1", *overrides) == 0
        found = read_model(tmp_path / name).provenance
        return found["loss"]["energy"], found["loss"]["forces"], found["optimizer"]["beta1"]

    assert settings("chosen") == (2, 1, 0.5)
    assert settings("given", "loss.energy=1", "loss.forces=2", "optimizer.beta1=0.9") == (1, 2, 0.9)
