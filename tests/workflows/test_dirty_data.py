"""What is masked or has no weight reaches neither the model nor an error figure."""

import json

import ase.io
import numpy as np
import pytest
from ase.constraints import FixAtoms

import mlip
from tests.samples import difference, mixed_frames, train, weights

KEYS = ["data.mask_fixed_atoms=true", "data.config_type_weights={odd:3,even:1}", "data.drop_outliers=true"]
SETTINGS = [*KEYS, "data.train_size=10", "trainer.max_steps=2", "trainer.precision=float64", "optimizer=adamw"]


def write_data(folder, junk):
    """`junk` is the force on the fixed atoms, and is added to the labels of a frame of weight zero."""
    folder.mkdir()
    for seed, (name, count) in enumerate({"train": 14, "valid": 3, "test": 3}.items()):
        frames = mixed_frames(count, seed)
        for index, atoms in enumerate(frames):
            atoms.info["config_type"] = "odd" if index % 2 else "even"
            atoms.set_constraint(FixAtoms(range(index % 3)))
            if "forces" in atoms.calc.results:
                atoms.calc.results["forces"][: index % 3] = junk
        frames[0].info["config_weight"] = 0
        frames[0].calc.results = {label: value + junk / 100 for label, value in frames[0].calc.results.items()}
        ase.io.write(folder / f"{name}.xyz", frames)
    return folder


def validation(run):
    return np.genfromtxt(run / "metrics.csv", delimiter=",", skip_header=1, ndmin=2)[:, 4:]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dirty")
    assert train(write_data(folder / "data", 0.0), folder / "run", *SETTINGS) == 0
    return folder / "run"


def test_junk_in_masked_labels_changes_nothing_however_the_batch_is_cut(run, tmp_path):
    other = tmp_path / "run"
    assert train(write_data(tmp_path / "data", 7.0), other, *SETTINGS, "data.max_atoms=5") == 0
    assert difference(weights(run), weights(other)) < 1e-10
    np.testing.assert_allclose(validation(other), validation(run), rtol=1e-8)
    ours, theirs = (json.loads((folder / "metrics.json").read_text())["test"] for folder in (run, other))
    assert ours == pytest.approx(theirs, rel=1e-8)


def test_the_errors_are_those_of_the_free_atoms_of_frames_with_a_weight(run):
    _, *frames = ase.io.read(run / "predictions.xyz", ":")
    errors = [(atoms.arrays["MLIP_forces"] - atoms.arrays["REF_forces"])[n:] for n, atoms in enumerate(frames, 1)]
    expected = np.abs(np.vstack(errors)).mean()
    assert json.loads((run / "metrics.json").read_text())["test"]["forces_mae"] == pytest.approx(expected, rel=1e-6)
    assert mlip.evaluate(run).errors["test"]["forces_mae"] == pytest.approx(expected, rel=1e-4)
    assert "config_weight=0 keeps 2 frames out of the loss" in (run / "train.log").read_text()


@pytest.mark.parametrize(
    "word",
    ["data.train_size=9", "data.mask_fixed_atoms=false", "data.config_type_weights={odd:2}", "data.drop_outliers=all"],
)
def test_a_resume_with_another_selection_is_refused(run, word, capsys):
    assert train(run.parent / "data", run, word) == 2
    assert f"{word.partition('=')[0]}: was " in capsys.readouterr().err


def test_a_resume_keeps_the_selection_of_its_record(run, capsys):
    assert train(run.parent / "data", run) == 0
    assert "is finished" in capsys.readouterr().out
