"""A stopped run carries on with the frames that it began with, or says why it cannot.

The fixture is a run of `COMMAND` that an earlier release stopped after two steps, with the model that it had after
four. Its trajectory has gradients as forces, zeros on a fixed atom and as stress, test frames and a `set=test`, which
a new run would refuse, mask and split differently.
"""

import json
import shutil

import pytest
from safetensors.torch import load_file

import mlip
from mlip.cli.main import main
from mlip.models.file.model_file import read_model
from tests.data.samples import lone_atom, molecules, write
from tests.paths import CASES, FIXTURES
from tests.samples import difference

WRONG_LABELS = FIXTURES / "run-on-wrong-labels"
COMMAND = "model=schnet model.width=4 model.layers=1 optimizer=adamw trainer.precision=float64 data.batch_size=2"


def resume(folder, *words, steps=4):
    places = "--datadir", str(folder / "data"), f"run_dir={folder / 'run'}"
    return main(["train", *places, *COMMAND.split(), f"trainer.max_steps={steps}", *words])


@pytest.fixture
def stopped(tmp_path):
    write(tmp_path / "data/a.xyz", molecules(10))
    assert resume(tmp_path, steps=1) == 0
    return tmp_path


def test_a_run_on_data_that_is_now_refused_ends_as_it_did(tmp_path):
    shutil.copytree(WRONG_LABELS, tmp_path, dirs_exist_ok=True)
    split = (tmp_path / "run/split.json").read_text()
    assert resume(tmp_path) == 0
    ours = load_file(tmp_path / "run/checkpoints/step-4/model.safetensors")
    assert difference(ours, load_file(tmp_path / "final.safetensors")) < 1e-9
    assert (tmp_path / "run/split.json").read_text() == split
    findings = json.loads((tmp_path / "run/verdict.json").read_text())["findings"]
    assert [one["level"] for one in findings if one["name"] == "forces_sign"] == ["fail"]


def test_a_model_of_such_a_run_finds_its_frames(tmp_path):
    model = read_model(WRONG_LABELS / "final.safetensors")
    model.provenance["data"]["path"] = str(WRONG_LABELS / "data")
    model.save(path := tmp_path / "model.safetensors")
    evaluation = mlip.evaluate(path, dtype="float64")
    assert [level for level, text in evaluation.findings if "look like gradients" in text] == ["fail"]
    assert evaluation.errors["test"]["forces_rmse"] == pytest.approx(1.2399507406267452)  # as that release reported it
    assert main(["calibrate", str(path), "--output", str(tmp_path / "calibrated.safetensors")]) == 0


def test_further_files_beside_the_data_are_not_read_even_if_they_are_broken(stopped, capsys):
    split = (stopped / "run/split.json").read_text()
    shutil.copy(CASES / "other_formats/input.data", stopped / "data")
    assert resume(stopped, steps=2) == 0
    assert "keeps the files that it began with" in capsys.readouterr().err
    (stopped / "data/b.xyz").write_text("oops\n")
    assert resume(stopped, steps=3) == 0
    assert (stopped / "run/split.json").read_text() == split

    (stopped / "run/split.json").write_text("[3]")
    assert resume(stopped) == 2
    assert "b.xyz frame 0" in capsys.readouterr().err


def test_files_that_now_read_differently_are_refused_with_the_cause_and_a_way_on(stopped, capsys, monkeypatch):
    frames = molecules(10)
    for atoms in frames:
        atoms.info["Weight"] = 2.0
    write(stopped / "data/a.xyz", [*frames, lone_atom("H", -500.0)])
    assert resume(stopped) == 2
    assert "reads it differently" not in capsys.readouterr().err  # only the user can have changed the frames

    monkeypatch.setattr("mlip.workflows.train.run.READER_VERSION", 1000)
    assert resume(stopped) == 2
    message = capsys.readouterr().err
    assert all(words in message for words in ("reads it differently", "data fingerprint: was", "init_from"))
    assert (
        resume(stopped, f"init_from={stopped / 'run/checkpoints/step-1'}", f"run_dir={stopped / 'new'}", steps=1) == 0
    )

    (stopped / "data/a.xyz").write_text("oops\n")
    assert resume(stopped) == 2
    assert "a.xyz frame 0" in capsys.readouterr().err
