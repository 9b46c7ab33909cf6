import re

import ase.io
import numpy as np
import pytest
import torch
import yaml
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

import mlip
from mlip.cli.main import main
from mlip.graph.batch import build_batch
from mlip.models.file.model_file import read_model
from tests.samples import difference, mixed_frames, train, weights, write_data
from tests.workflows.alloys import alloys
from tests.workflows.fit_only import left_out
from tests.workflows.runs import signal_at

pytestmark = pytest.mark.usefixtures("fit_only")


@pytest.fixture(scope="module")
def source(small_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    settings = "model=painn", "model.layers=2", "model.base_width=4", "trainer.max_steps=8"
    with left_out():
        assert train(small_data, folder, *settings) == 0
    return folder


def energies(model, frames):
    """Per atom."""
    calculator = mlip.MLIPCalculator(model, device="cpu", dtype="float64")
    return np.array([calculator.get_potential_energy(atoms) / len(atoms) for atoms in frames])


def errors(model, frames):
    return energies(model, frames) - [atoms.get_potential_energy() / len(atoms) for atoms in frames]


def before_the_first_step(source, frames, folder):
    ase.io.write(folder / "train.xyz", frames)
    assert finetune(source, folder / "train.xyz", folder / "run", "trainer.max_steps=1", "optimizer.lr=1e-12") == 0
    return folder / "run"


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
    assert "init_from has model.width=8, so the preset's 64 is not used" in capsys.readouterr().err
    assert read_model(tmp_path).spec == read_model(source).spec


@pytest.mark.parametrize("formulas", [["Cu2Ag2"], ["Cu2Ag2", "Cu3Ag", "AuAg3"], ["Cu2Ag2", "Cu2Au2"]], ids="-".join)
def test_a_new_element_does_not_move_the_old_ones(formulas, alloy_model, tmp_path):
    new, old = alloys(*formulas, zeros={"Ag": -1500}), alloys("Cu4", "Au4", "Cu2Au2")[:3]
    start = before_the_first_step(alloy_model, new, tmp_path)
    assert np.abs(energies(start, old) - energies(alloy_model, old)).max() < 0.1
    assert np.abs(errors(start, new)).max() < 0.5


def test_old_elements_beside_a_new_one_follow_another_code_where_the_frames_show_it(alloy_model, tmp_path):
    zeros = {"Cu": -5000, "Ag": -1500}
    start = before_the_first_step(alloy_model, alloys("Cu2Ag2", "Cu3Ag", zeros=zeros), tmp_path)
    assert np.abs(errors(start, alloys("Cu4", "Cu2Ag2", "Au4", zeros=zeros)[:3])).max() < 0.5


def test_an_old_elements_first_lone_atom_does_not_move_its_bound_atoms(alloy_model, tmp_path):
    lone = Atoms("Cu")
    lone.calc = SinglePointCalculator(lone, energy=3.51)
    start, copper = before_the_first_step(alloy_model, [*alloys("Cu2Ag2"), lone], tmp_path), alloys("Cu4")[:1]
    assert energies(start, [lone]) == pytest.approx(3.51)
    assert energies(start, copper) == pytest.approx(energies(alloy_model, copper), abs=0.1)


def test_the_rate_follows_the_error_on_the_new_frames_and_never_on_test_frames(alloy_model, tmp_path, capsys):
    def rate(name, new, test, *overrides):
        (tmp_path / name).mkdir()
        ase.io.write(tmp_path / name / "train.xyz", new)
        ase.io.write(tmp_path / name / "test.xyz", test)
        run = tmp_path / f"{name}-run"
        assert finetune(alloy_model, tmp_path / name, run, "trainer.max_steps=1", *overrides) == 0
        used = yaml.safe_load((run / "config.yaml").read_text())["optimizer"]["lr"]
        assert read_model(run).provenance["optimizer"]["lr"] == used
        logged = re.findall(r"Chose optimizer.lr=(\S+)", (run / "train.log").read_text())
        assert logged == ([] if overrides else [f"{used:g}"])
        return used

    known, foreign = alloys("Cu2Au2", seed=1), alloys("Cu2Au2", seed=2)
    for atoms in foreign:
        atoms.calc.results["forces"] *= 3
    assert rate("known", known, known) == rate("foreign test", known, foreign) <= 0.002
    assert rate("foreign", foreign, known) == 0.008
    assert rate("given", known, known, "optimizer.lr=0.008") == 0.008


def test_the_starting_model_is_kept_if_no_step_beats_it_also_over_a_resume(
    alloy_model, fit_only, tmp_path, monkeypatch, capsys
):
    frames = alloys("Cu4", "Cu2Au2")
    start = before_the_first_step(alloy_model, frames, tmp_path)
    signal_at(monkeypatch, 2)
    words = alloy_model, tmp_path / "train.xyz", tmp_path / "wild", "trainer.max_steps=4", "optimizer.lr=0.5"
    assert finetune(*words) == 75
    (tmp_path / "wild/model.safetensors").unlink()
    capsys.readouterr()
    fit_only.close()
    assert finetune(*words) == 0
    assert "No step beat the starting model" in capsys.readouterr().out
    assert difference(weights(tmp_path / "wild"), weights(start)) < 1e-6
