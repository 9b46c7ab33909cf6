"""Stopped runs whose files now read differently: `Weight` is a weight, and an atom in a box is a lone atom.

Each fixture is a run of `COMMAND` that the release with that version of the cache stopped after two steps, with its
cache, and the model that it had after four.
"""

import json
import shutil

import pytest
from safetensors.torch import load_file

import mlip
from mlip.cli.main import main
from mlip.data.cache.integrity import MANIFEST, write_manifest
from tests.ranks import ROOT
from tests.samples import difference

FIXTURES = ROOT / "tests/fixtures/earlier-caches"
COMMAND = "model=schnet model.width=4 model.layers=1 optimizer=adamw trainer.precision=float64 data.batch_size=2"


def stopped(version, folder):
    """A copy, whose cache is told where the data now is."""
    data = shutil.copytree(FIXTURES / "data", folder / "data")
    shutil.copytree(FIXTURES / version, folder, dirs_exist_ok=True)
    (cache,) = (folder / "cache").iterdir()
    manifest = json.loads(text := (cache / MANIFEST).read_text())
    manifest = json.loads(text.replace(manifest["path"], str(data)))
    manifest.pop("own_crc", None)
    write_manifest(cache, manifest)
    return folder


def resume(folder, *words, steps=4):
    places = "--datadir", str(folder / "data"), f"run_dir={folder / 'run'}", f"data.cache_dir={folder / 'cache'}"
    return main(["train", *places, *COMMAND.split(), f"trainer.max_steps={steps}", *words])


@pytest.mark.parametrize("version", ["v2", "v4-first", "v4", "v5"])
def test_a_run_carries_on_from_its_old_cache(version, tmp_path, capsys):
    assert resume(stopped(version, tmp_path)) == 0
    assert "keeps the frames that it began with, from its old cache" in capsys.readouterr().err
    ours = load_file(tmp_path / "run/checkpoints/step-4/model.safetensors")
    assert difference(ours, load_file(tmp_path / "final.safetensors")) < 1e-9


def test_it_does_so_again_and_is_evaluated_on_its_own_frames(tmp_path, capsys):
    cache = f"data.cache_dir={tmp_path / 'cache'}"
    assert resume(stopped("v5", tmp_path), steps=3) == 0
    (tmp_path / "run/metrics.json").unlink()
    assert main(["cache", "--prune", cache]) == 0
    assert resume(tmp_path) == 0
    errors = json.loads((tmp_path / "run/metrics.json").read_text())["test"]
    found = mlip.evaluate(tmp_path / "run", None, cache, dtype="float64").errors["test"]
    assert found["forces_rmse"] == pytest.approx(errors["forces_rmse"])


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
    shutil.copy(ROOT / "tests/data/cases/other_formats/input.data", tmp_path / "data")
    assert resume(tmp_path, steps=2) == 0
    assert "keeps the files that it began with" in capsys.readouterr().err
