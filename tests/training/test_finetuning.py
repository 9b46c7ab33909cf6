import ase.io
import pytest
import torch

from mlip.cli.main import main
from mlip.data.batch import build_batch
from mlip.models.file import read_model
from tests.samples import difference, mixed_frames, train, weights, write_data
from tests.training.test_resume import signal_at


@pytest.fixture(scope="module")
def source(small_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    assert train(small_data, folder, "model=painn", "model.layers=2", "model.base_width=4", "trainer.max_steps=8") == 0
    return folder


def finetune(source, data, folder, *overrides):
    return main(["train", "--datadir", str(data), f"init_from={source}", f"run_dir={folder}", *overrides])


@pytest.mark.parametrize("mode", ["full", "readout", "lora"])
def test_each_mode_changes_what_it_should_and_gives_an_ordinary_model(mode, source, small_data, tmp_path, capsys):
    assert finetune(source, small_data, tmp_path, f"finetune={mode}", "lora_rank=2", "trainer.max_steps=4") == 0
    assert "before fine-tuning" in capsys.readouterr().out
    assert read_model(tmp_path).spec == read_model(source).spec
    before, after = weights(source), weights(tmp_path)
    for name in (name for name in before if name.startswith("backbone.")):
        is_matrix = before[name].ndim == 2 and "embedding" not in name
        change = after[name] - before[name]
        assert change.any() == {"full": True, "readout": ".readout." in name, "lora": is_matrix}[mode], name
        if mode == "lora" and is_matrix:
            assert torch.linalg.matrix_rank(change, atol=1e-5) <= 2


def test_reference_energies_follow_data_from_another_code(source, tmp_path):
    frames, potential = mixed_frames(), read_model(source).potential("float64")
    for atoms in frames:  # what the model already predicts, on other zeros of energy
        offset = -1e4 * atoms.symbols.count("Cu") - 2e4 * atoms.symbols.count("Au")
        atoms.calc.results = {"energy": float(potential(build_batch([atoms], 4.0))["energy"]) + offset}
    ase.io.write(tmp_path / "train.xyz", frames)
    assert finetune(source, tmp_path / "train.xyz", tmp_path / "run", "trainer.max_steps=1") == 0
    shift = weights(tmp_path / "run")["reference_energies"] - weights(source)["reference_energies"]
    assert shift.tolist() == pytest.approx([-1e4, -2e4], abs=1e-4)


@pytest.mark.parametrize("precision", ["float32", "bf16"])
def test_lora_adds_an_element_keeps_the_old_ones_and_resumes(precision, source, tmp_path, monkeypatch):
    data = write_data(tmp_path / "data", elements=("Cu", "Ag"))
    settings = ["finetune=lora", "trainer.max_steps=6", f"trainer.precision={precision}"]
    assert finetune(source, data, tmp_path / "whole", *settings) == 0
    assert read_model(tmp_path / "whole").spec.elements == (29, 79, 47)
    assert weights(tmp_path / "whole")["reference_energies"][1] == weights(source)["reference_energies"][1]
    signal_at(monkeypatch, 3)
    assert [finetune(source, data, tmp_path / "run", *settings) for _ in range(2)] == [75, 0]
    assert difference(weights(tmp_path / "run"), weights(tmp_path / "whole")) == 0


@pytest.mark.parametrize("override", ["model.width=99", "model=schnet"])
def test_another_architecture_than_the_files_is_refused(override, source, small_data, tmp_path, capsys):
    assert finetune(source, small_data, tmp_path, override) == 2
    assert "contradicts init_from" in capsys.readouterr().err


def test_the_files_architecture_wins_over_a_presets_with_a_warning(source, small_data, tmp_path, capsys):
    settings = ["experiment=accurate", "trainer.max_steps=1", "trainer.compile=false", "model.layers=2"]
    assert finetune(source, small_data, tmp_path, *settings) == 0
    assert "init_from has model.width=8, so the preset's 96 is not used" in capsys.readouterr().err
    assert read_model(tmp_path).spec == read_model(source).spec
    assert read_model(tmp_path).provenance["optimizer"]["lr"] == 0.005
