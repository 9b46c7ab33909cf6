"""Stopped runs whose files now read differently: `Weight` is a weight, and an atom in a box is a lone atom.

Each fixture is a run of `COMMAND` that the release with that version of the cache stopped after two steps, with its
cache, and the model that it had after four. That of version 6 has its own data, an OUTCAR whose NELECT is now a charge.
`v6-faults` has no cache, and data that a new run would refuse, mask and split differently.
"""

import json
import shutil

import pytest
from safetensors.torch import load_file

import mlip
from mlip.cli.main import main
from mlip.core.conditions import State
from mlip.data.cache.integrity import MANIFEST, write_manifest
from mlip.models.file.model_file import read_model
from mlip.workflows.calibrate.recorded_data import recorded_dataset
from tests.ranks import ROOT
from tests.samples import difference

FIXTURES = ROOT / "tests/fixtures/earlier-caches"
COMMAND = "model=schnet model.width=4 model.layers=1 optimizer=adamw trainer.precision=float64 data.batch_size=2"


def stopped(version, folder):
    """A copy, whose cache is told where the data now is."""
    shutil.copytree(FIXTURES / version, folder, dirs_exist_ok=True)
    if not (data := folder / "data").exists():
        shutil.copytree(FIXTURES / "data", data)
    (cache,) = (folder / "cache").iterdir()
    manifest = json.loads(text := (cache / MANIFEST).read_text())
    manifest = json.loads(text.replace(manifest["path"], str(data)))
    manifest.pop("own_crc", None)
    write_manifest(cache, manifest)
    return folder


def resume(folder, *words, steps=4):
    places = "--datadir", str(folder / "data"), f"run_dir={folder / 'run'}", f"data.cache_dir={folder / 'cache'}"
    return main(["train", *places, *COMMAND.split(), f"trainer.max_steps={steps}", *words])


@pytest.mark.parametrize("version", ["v2", "v4-first", "v4", "v5", "v6"])
def test_a_run_carries_on_from_its_old_cache(version, tmp_path, capsys):
    assert resume(stopped(version, tmp_path)) == 0
    assert "keeps the frames that it began with, from its old cache" in capsys.readouterr().err
    ours = load_file(tmp_path / "run/checkpoints/step-4/model.safetensors")
    assert difference(ours, load_file(tmp_path / "final.safetensors")) < 1e-9


@pytest.mark.parametrize("version", ["v5", "v6"])
def test_it_does_so_again_and_is_evaluated_on_its_own_frames(version, tmp_path):
    cache = f"data.cache_dir={tmp_path / 'cache'}"
    assert resume(stopped(version, tmp_path), steps=3) == 0
    (tmp_path / "run/metrics.json").unlink()
    assert main(["cache", "--prune", cache]) == 0
    assert resume(tmp_path) == 0
    findings = json.loads((tmp_path / "run/verdict.json").read_text())["findings"]
    assert [one["level"] for one in findings if one["name"] == "old_reading"] == ["caution"]
    errors = json.loads((tmp_path / "run/metrics.json").read_text())["test"]
    found = mlip.evaluate(tmp_path / "run", None, cache, dtype="float64").errors["test"]
    assert found["forces_rmse"] == pytest.approx(errors["forces_rmse"])
    calibrated_on = recorded_dataset(read_model(tmp_path / "run"), {"data.cache_dir": str(tmp_path / "cache")})
    assert calibrated_on.conditions.states == (State(),)


def test_a_run_on_data_that_is_now_refused_ends_as_it_did(tmp_path):
    """Its trajectory has gradients as forces, zeros on a fixed atom and as stress, test frames and a `set=test`."""
    shutil.copytree(FIXTURES / "v6-faults", tmp_path, dirs_exist_ok=True)
    split = (tmp_path / "run/split.json").read_text()
    assert resume(tmp_path) == 0
    ours = load_file(tmp_path / "run/checkpoints/step-4/model.safetensors")
    assert difference(ours, load_file(tmp_path / "final.safetensors")) < 1e-9
    assert (tmp_path / "run/split.json").read_text() == split
    findings = json.loads((tmp_path / "run/verdict.json").read_text())["findings"]
    assert [one["level"] for one in findings if one["name"] == "forces_sign"] == ["fail"]


def test_a_model_of_such_a_run_finds_its_frames(tmp_path):
    folder, cache = FIXTURES / "v6-faults", f"data.cache_dir={tmp_path / 'cache'}"
    model = read_model(folder / "final.safetensors")
    model.provenance["data"]["path"] = str(folder / "data")
    model.save(path := tmp_path / "model.safetensors")
    evaluation = mlip.evaluate(path, None, cache, dtype="float64")
    assert [level for level, text in evaluation.findings if "look like gradients" in text] == ["fail"]
    errors = evaluation.errors["test"]
    assert errors["forces_rmse"] == pytest.approx(1.2399507406267452)  # as that release reported it
    assert main(["calibrate", str(path), cache, "--output", str(tmp_path / "calibrated.safetensors")]) == 0


@pytest.mark.parametrize("version", ["v2", "v5"])
def test_without_that_cache_it_says_what_changed_and_its_checkpoint_still_serves(version, tmp_path, capsys):
    shutil.rmtree(stopped(version, tmp_path) / "cache")
    assert resume(tmp_path) == 2
    message, start = capsys.readouterr().err, f"init_from={tmp_path / 'run/checkpoints/step-2'}"
    assert all(words in message for words in ("Weight on 6 frames", "an atom alone in a box", start))
    assert resume(tmp_path, start, f"run_dir={tmp_path / 'new'}", steps=1) == 0


def test_the_old_cache_does_not_hide_a_change_of_the_users(tmp_path, capsys):
    assert resume(stopped("v5", tmp_path), "data.energy_unit=Hartree") == 2
    assert "data fingerprint: was" in capsys.readouterr().err
    file = tmp_path / "data/water.xyz"
    file.write_text(file.read_text().replace("energy=-1", "energy=-2"))
    assert resume(tmp_path) == 2
    assert "Its files have changed or" in capsys.readouterr().err


def test_files_of_a_new_format_beside_the_data_do_not_end_a_run(tmp_path, capsys):
    (tmp_path / "data").mkdir()
    shutil.copy(FIXTURES / "data/water.xyz", tmp_path / "data")
    assert resume(tmp_path, steps=1) == 0
    shutil.copy(ROOT / "tests/cases/other_formats/input.data", tmp_path / "data")
    assert resume(tmp_path, steps=2) == 0
    assert "keeps the files that it began with" in capsys.readouterr().err
