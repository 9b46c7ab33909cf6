"""What a release wrote gives the results that it gave then. tests/fixtures/runs.py made the files."""

import shutil

import pytest

from mlip.cli.main import main
from tests.fixtures.runs import command, predictions
from tests.paths import FIXTURES, ROOT
from tests.released import assert_ends_as_it_did, assert_predicts_as_it_did
from tests.samples import TINY

RUNS = sorted(path.parent for path in FIXTURES.glob("format-*/runs/*/results.json"))
each_run = pytest.mark.parametrize("fixture", RUNS, ids=lambda path: f"{path.parents[1].name}-{path.name}")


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
@pytest.mark.parametrize("name", ["format-5-tesseral-3/runs/klsoap", "format-1/runs/lora"])
def test_the_old_command_trains_the_same_model_from_the_start(name, tmp_path):
    """Pins the initial weights, the fits and the first steps. The changelog names the settings of the old defaults."""
    fixture = FIXTURES / name
    old_defaults = ["replay=null"] if "lora" in name else []
    assert main([*command(fixture.name, fixture.parent, tmp_path), *old_defaults]) == 0
    assert_ends_as_it_did(fixture, tmp_path)
    assert_predicts_as_it_did(fixture, tmp_path / "checkpoints/step-7", 1e-7)


def test_a_run_on_the_shipped_frames_resumes_after_the_package_has_moved(tmp_path):
    data, settings = shutil.copytree(ROOT / "data/methanol", tmp_path / "old"), [f"run_dir={tmp_path / 'run'}", *TINY]
    assert main(["train", "--datadir", str(data), *settings, "trainer.max_steps=1"]) == 0
    shutil.rmtree(data)
    assert main(["train", *settings, "trainer.max_steps=2"]) == 0
    assert (tmp_path / "run/checkpoints/step-2").is_dir()
