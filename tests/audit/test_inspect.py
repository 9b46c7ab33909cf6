import json

import numpy as np
import pytest

from mlip.cli.inspect import run
from mlip.config.schema import DataConfig
from tests.audit.spoiling import PUBLIC, needs_public_sets
from tests.data.samples import CUTOFF, crystals, load, molecules, warnings_of, write


def test_the_json_totals_are_in_converted_units(tmp_path, capsys):
    periodic, gas = crystals(4), molecules(2)
    write(tmp_path / "train.xyz", periodic)
    write(tmp_path / "test.xyz", gas)
    run(DataConfig(path=str(tmp_path), energy_unit="kJ/mol"), CUTOFF, as_json=True)
    report = json.loads(capsys.readouterr().out)
    total, unit = report["total"], 0.01036427
    assert (total["frames"], total["atoms"], total["elements"]) == (6, 28, ["H", "C", "O", "Cu", "Au"])
    assert total["labels"] == {"energy": 6, "forces": 6, "stress": 4}
    energies = [atoms.get_potential_energy() for atoms in periodic + gas]
    forces = np.vstack([atoms.get_forces() for atoms in periodic + gas])
    assert total["energy_mean"] == pytest.approx(unit * np.mean(energies))
    assert total["forces_rms"] == pytest.approx(unit * np.sqrt(np.mean(forces**2)))
    assert total["stress_mean"] == pytest.approx(unit * np.mean([atoms.get_stress() for atoms in periodic], axis=0))
    assert report["sets"]["test"]["stress_mean"] is None
    assert "Training from scratch would stop: H, C, O occurs" in report["warnings"][-1]


def test_the_text_shows_files_sets_fit_outliers_and_leaks(tmp_path, capsys):
    frames = molecules(20)
    frames[4].calc.results["energy"] += 60
    write(tmp_path / "train.xyz", frames)
    write(tmp_path / "test_hot.xyz", frames[:1])
    (tmp_path / "README").write_text("methanol")
    run(DataConfig(path=str(tmp_path), valid_fraction=0, accept=["shared_frames"]), CUTOFF, as_json=False)
    text = " ".join(capsys.readouterr().out.split())
    shortest = min(atoms.get_all_distances()[np.triu_indices(6, 1)].min() for atoms in frames)
    for expected in (
        "train.xyz xyz 20 frames train",
        "Passed over README",
        "total 21 21 21 0 6 5.0 (5-5)",
        "Reference energies, eV: H",
        f"Shortest distance: {shortest:.3f} Å",
        "Outliers train.xyz frame 4 energy 10 eV/atom",
        "train and test_hot 1 test_hot.xyz frame 0",
    ):
        assert expected in text


def test_a_folder_of_test_files_can_be_inspected(tmp_path, capsys):
    write(tmp_path / "test_a.xyz", molecules(2))
    write(tmp_path / "test_b.xyz", crystals(2))
    run(DataConfig(path=str(tmp_path)), CUTOFF, as_json=False)
    assert "nothing to train on" in capsys.readouterr().out


@pytest.mark.slow
@needs_public_sets
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("acetylacetone", {"train": 450, "valid": 50, "test_300K": 650, "test_600K": 650}),
        ("ethanol", {"train": 900, "valid": 100, "test": 1000}),
        ("silicon", {"train": 193, "valid": 21, "test": 25}),
    ],
)
def test_public_sets_load_with_no_override_and_no_warning(name, sizes):
    dataset = load(PUBLIC / name)
    assert {name: len(frames) for name, frames in dataset.named().items()} == sizes
    assert (dataset.frames.has("energy") & dataset.frames.has("forces")).all()
    assert dataset.frames.has("stress").all() == (name == "silicon")
    assert warnings_of(dataset) == []
