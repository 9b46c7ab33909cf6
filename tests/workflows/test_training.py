import csv
import io
import json
import re
import sys

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

from mlip.cli.main import main
from mlip.config.schema import DataConfig, LossConfig
from mlip.graph.batch import build_batch
from mlip.models.compile.compiled import CompiledPotential
from mlip.models.file.model_file import read_model
from mlip.preparation.evaluation_sets import load_sets
from mlip.training.loss import BatchLoss
from mlip.training.trainer import Trainer
from tests.ranks import ROOT
from tests.samples import TINY, difference, mixed_frames, train, weights

pytestmark = pytest.mark.usefixtures("fit_only")


def rows(folder):
    with (folder / "metrics.csv").open() as file:
        return list(csv.DictReader(file))


def test_the_shipped_data_trains_from_any_folder(fit_only, tmp_path, monkeypatch, capsys):
    fit_only.close()
    monkeypatch.chdir(tmp_path)
    assert main(["train", "trainer.max_epochs=5", "trainer.tensorboard=true"]) == 0
    (folder,) = (tmp_path / "runs").iterdir()
    assert list(tmp_path.iterdir()) == [tmp_path / "runs"]
    assert {"model.safetensors", "config.yaml", "train.log", "split.json"} <= {path.name for path in folder.iterdir()}
    assert [row["epoch"] for row in rows(folder)] == list("12345")
    assert list((folder / "tensorboard").glob("events*"))
    assert json.loads((folder / "metrics.json").read_text())["test"]["forces_rmse"] < 0.2  # of forces near 1.3 eV/Å
    printed = capsys.readouterr().out
    assert "\r" not in printed and "epoch 5" in printed and "Frames: train 225" in (folder / "train.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    "choice",
    [
        "",
        "model=painn optimizer=muon",
        "model=schnet optimizer=shampoo",
        "optimizer=adamw trainer.precision=bf16 trainer.max_steps=300",
    ],
)
def test_energy_forces_and_stress_are_learned(choice, tmp_path):
    settings = ["model.width=32", "trainer.max_steps=150", "trainer.validate_every=5", *choice.split()]
    assert train(ROOT / "data/copper_gold", tmp_path, *settings) == 0
    first, *_, last = rows(tmp_path)
    for column in ("valid_energy_rmse", "valid_forces_rmse", "valid_stress_rmse"):
        assert float(last[column]) < 0.6 * float(first[column])


def test_a_terminal_gets_a_bar_with_errors_and_time_left(small_data, tmp_path, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stdout", terminal)
    assert train(small_data, tmp_path, "trainer.max_epochs=2") == 0
    assert any("%|" in line and "left" in line and "meV/Å" in line for line in terminal.getvalue().split("\r"))


def test_the_seed_decides_the_model(small_data, tmp_path):
    assert train(small_data, tmp_path, "--multirun", "seed=1,1,2", "trainer.max_steps=3") == 0
    first, same, other = (weights(tmp_path / name) for name in "012")
    assert difference(first, same) == 0 < difference(first, other)


def test_a_time_budget_ends_the_run_annealed(small_data, tmp_path):
    assert train(small_data, tmp_path, "trainer.max_time=1.5") == 0
    *_, before, last = rows(tmp_path)
    assert float(before["seconds"]) < 1.5 <= float(last["seconds"])
    assert float(last["lr"]) < 0.5 * max(float(row["lr"]) for row in rows(tmp_path))


def test_early_stopping_leaves_the_best_model_in_the_folder(small_data, tmp_path, monkeypatch):
    losses = iter([3.0, 1.0, 1.008, float("nan"), 0.5])
    monkeypatch.setattr(Trainer, "validate", lambda *_: {"loss": next(losses)})
    assert train(small_data, tmp_path, "trainer.max_epochs=50", "trainer.patience=2") == 0
    assert [row["step"] for row in rows(tmp_path)] == ["4", "8", "12", "16"]
    assert read_model(tmp_path).provenance["step"] == 12  # within the default trainer.best_margin


def test_a_non_finite_loss_names_the_frame_and_keeps_a_good_model(tmp_path, capsys):
    frames = mixed_frames(8)
    frames[2].calc.results["energy"] = 0.0
    frames[2].info["config_weight"] = 1e308
    ase.io.write(tmp_path / "train.xyz", frames)
    settings = ["data.batch_size=1", "data.valid_fraction=0", "loss.forces=100"]
    assert train(tmp_path / "train.xyz", tmp_path / "run", *settings) == 1
    message = capsys.readouterr().err
    assert "on train.xyz frame 2." in message and "Traceback" not in message
    assert f"The last good model is {tmp_path / 'run/model.safetensors'}" in message
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path / "run").values())


def test_one_frame_trains(tmp_path):
    ase.io.write(tmp_path / "one.xyz", mixed_frames(1))
    assert train(tmp_path / "one.xyz", tmp_path / "run", "trainer.max_epochs=10") == 0
    assert float(rows(tmp_path / "run")[-1]["valid_loss"]) < float(rows(tmp_path / "run")[0]["valid_loss"])


def test_lone_atoms_keep_their_energy_and_bound_ones_their_offset(tmp_path):
    frames = mixed_frames(6)
    lone = [Atoms(symbol) for symbol in ("Cu", "Au")]
    for atoms, energy in zip(lone, (7.0, 9.0), strict=True):
        atoms.calc = SinglePointCalculator(atoms, energy=energy)
    ase.io.write(tmp_path / "train.xyz", frames + lone)
    assert train(tmp_path / "train.xyz", tmp_path / "run", "trainer.max_steps=2") == 0
    potential = read_model(tmp_path / "run").potential()
    assert [float(potential(build_batch([atoms], 4.0))["energy"]) for atoms in lone] == [7.0, 9.0]
    assert abs(float(potential(build_batch([frames[0]], 4.0))["energy"]) - frames[0].get_potential_energy()) < 4


def test_the_loss_masks_missing_labels_and_honours_weights(tmp_path):
    structures = mixed_frames()
    structures[0].info["config_weight"] = 3.0
    ase.io.write(tmp_path / "a.xyz", structures)
    frames = load_sets(DataConfig(str(tmp_path)), 4.0).sets["a"]
    indices = np.arange(len(frames))
    batch = frames.batch(indices)
    # Off by 1 eV an atom, 2 eV/Å and 3 eV/Å³, whether there is a label or not.
    sizes, first = batch.sizes, torch.eye(6)[0]
    offsets = {"energy": sizes, "forces": 2 * first[:3], "stress": 3 * first}
    wrong = {name: batch.values[name] + offset for name, offset in offsets.items()}
    loss = BatchLoss(LossConfig(energy=1, forces=10, stress=100), frames)
    found = loss.by_frame(wrong, batch, loss.weights(frames)).numpy()
    energy, forces, stress = frames.has("energy"), frames.has("forces") * frames.sizes, frames.has("stress")
    assert not (energy.all() or forces.all() or stress.all())
    expected = energy / energy.sum() + 20 * forces / forces.sum() + 300 * stress / stress.sum()
    np.testing.assert_allclose(found, expected * np.where(indices == 0, 3, 1), rtol=1e-3)


def test_jobs_that_start_in_the_same_second_get_their_own_folders(small_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("time.strftime", lambda *_: "now")
    assert main(["train", "--datadir", str(small_data), *TINY, "-m", "seed=0,1", "trainer.max_steps=1"]) == 0
    assert sorted(path.name for path in (tmp_path / "runs").iterdir()) == ["now", "now_2"]


@pytest.mark.parametrize(
    ("layout", "cause"), [("parallel=auto", "no compiler"), ("parallel=fsdp2 parallel.wrap=size", "wrap=block")]
)
def test_a_run_that_cannot_be_compiled_says_so_and_goes_on(layout, cause, small_data, tmp_path, monkeypatch, capsys):
    def fail(*_):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(CompiledPotential, "__init__", fail)
    assert train(small_data, tmp_path, "trainer.compile=true", "trainer.max_steps=2", *layout.split()) == 0
    assert re.search(f"not compiling.*{cause}", capsys.readouterr().err)
