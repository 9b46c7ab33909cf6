"""What a release wrote gives the results that it gave then. tests/fixtures/runs.py made the files."""

import json
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file

from mlip.cli.main import main
from tests.fixtures.runs import SOURCES, command, predictions
from tests.ranks import ROOT
from tests.samples import TINY, difference, weights

RUNS = sorted(path.parent for path in ROOT.glob("tests/fixtures/format-*/runs/*/results.json"))
# New models began otherwise before it. Its one fine-tune let the added nitrogen move carbon's reference energy.
NEWEST = "format-2-tesseral-2"
each_run = pytest.mark.parametrize("fixture", RUNS, ids=lambda path: f"{path.parents[1].name}-{path.name}")


def results(fixture):
    return json.loads((fixture / "results.json").read_text())


def assert_ends_as_it_did(fixture, run):
    tolerance = 2e-5 if fixture.name == "float32" else 1e-9  # another CPU rounds float32 differently
    assert difference(weights(run / "checkpoints/step-7"), load_file(fixture / "final.safetensors")) < tolerance
    progress, expected = json.loads((run / "checkpoints/step-7/state.json").read_text())["progress"], results(fixture)
    assert progress | {"seconds": 0} == pytest.approx(expected["progress"] | {"seconds": 0}, rel=tolerance)
    metrics = json.loads((run / "metrics.json").read_text())
    assert metrics.keys() == expected["metrics"].keys()
    for name, errors in expected["metrics"].items():  # later releases add figures
        assert {key: metrics[name][key] for key in errors} == pytest.approx(errors, rel=10 * tolerance)


def assert_predicts_as_it_did(fixture, model, tolerance):
    dtype, tolerance = ("float32", 2e-5) if fixture.name == "float32" else ("float64", tolerance)
    found = predictions(model, fixture.parent, dtype)
    for ours, theirs in zip(found, results(fixture)["predictions"], strict=True):
        for key, expected in theirs.items():
            np.testing.assert_allclose(ours[key], expected, rtol=tolerance / 10, atol=tolerance)


@each_run
def test_the_model_predicts_what_it_did(fixture):
    assert_predicts_as_it_did(fixture, fixture / "final.safetensors", 1e-10)


@each_run
def test_float32_does_not_round_a_lone_atoms_energy(fixture):
    assert predictions(fixture / "final.safetensors", fixture.parent, "float32")[0]["energy"] == 3.2


@each_run
def test_the_stopped_run_resumes_with_its_old_command(fixture, tmp_path):
    run = shutil.copytree(fixture / "run", tmp_path / "run")
    assert main(command(fixture.name, fixture.parent, run)) == 0
    assert "Resuming from" in (run / "train.log").read_text()
    assert_ends_as_it_did(fixture, run)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fixture", [path for path in RUNS if (path.parents[1].name == NEWEST) != (path.name in SOURCES)]
)
def test_the_old_command_trains_the_same_model_from_the_start(fixture, tmp_path):
    """Pins the initial weights, the fits and the first steps. A deliberate change of a default ends this for a run."""
    assert main(command(fixture.name, fixture.parent, tmp_path)) == 0
    assert_ends_as_it_did(fixture, tmp_path)
    assert_predicts_as_it_did(fixture, tmp_path / "checkpoints/step-7", 1e-7)


def test_a_run_on_the_shipped_frames_resumes_after_the_package_has_moved(tmp_path):
    data, settings = shutil.copytree(ROOT / "data/methanol", tmp_path / "old"), [f"run_dir={tmp_path / 'run'}", *TINY]
    assert main(["train", "--datadir", str(data), *settings, "trainer.max_steps=1"]) == 0
    shutil.rmtree(data)
    assert main(["train", *settings, "trainer.max_steps=2"]) == 0
    assert (tmp_path / "run/checkpoints/step-2").is_dir()
