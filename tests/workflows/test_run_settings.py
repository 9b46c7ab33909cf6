"""Other files are read with those settings of the model's run that fit them."""

import dataclasses
import shlex

import numpy as np
import pytest
from ase import units
from ase.build import bulk
from ase.io import read, write

import mlip
from mlip.cli.main import main
from mlip.models.file.model_file import read_model
from tests.samples import TINY, labelled
from tests.workflows.waters import waters

KCAL = units.kcal / units.mol
SWAPPED = ["xx", "yy", "zz", "xy", "yz", "xz"]
# A run's settings, and how files like its own differ from clean ones.
RUNS = {
    "kcal/mol": ({"energy_unit": "kcal/mol"}, {"energy": 1 / KCAL, "forces": 1 / KCAL, "stress": 1 / KCAL}),
    "Bohr": ({"length_unit": "Bohr"}, {"length": 1 / units.Bohr, "forces": units.Bohr, "stress": units.Bohr**3}),
    "gradients": ({"forces_sign": -1, "forces_key": "grad"}, {"forces": -1, "forces_key": "grad"}),
    "pressure": ({"stress_unit": "kbar", "stress_sign": -1}, {"stress": -10 / units.GPa}),
    "order": ({"stress_order": SWAPPED}, {"order": [0, 1, 2, 5, 3, 4]}),
}


@pytest.fixture(scope="module")
def clean(small_data, tmp_path_factory):
    """Return a model that has learned a little, and frames with the labels that it was trained towards."""
    folder = tmp_path_factory.mktemp("run")
    model = mlip.train(small_data, *TINY, f"run_dir={folder}", "trainer.max_steps=60", "optimizer.lr=0.03")
    return read_model(model.path), [labelled(sheared(seed), "energy", "forces", "stress") for seed in range(6)]


def sheared(seed):
    atoms = bulk("Cu", a=3.8).repeat(2)
    atoms.symbols[::2] = "Au"
    atoms.set_cell(atoms.cell @ (np.eye(3) + np.random.default_rng(seed).uniform(-0.05, 0.05, (3, 3))), True)
    atoms.rattle(0.1, seed=seed)
    return atoms


def written(frames, energy=1, forces=1, stress=1, length=1, order=slice(None), forces_key="REF_forces", **info):
    copies = [atoms.copy() for atoms in frames]
    for copy, atoms in zip(copies, frames, strict=True):
        copy.set_cell(length * atoms.cell.array, scale_atoms=True)
        copy.info |= {"REF_energy": energy * atoms.get_potential_energy(), **info}
        copy.info["REF_stress"] = stress * atoms.get_stress()[order]
        copy.arrays[forces_key] = forces * atoms.get_forces()
    return copies


def of_a_run_with(file, **settings):
    return dataclasses.replace(file, provenance={**file.provenance, "data": {**file.recorded("data"), **settings}})


def errors(model, frames, *overrides):
    found = mlip.evaluate([model], frames, *overrides).errors
    return {name: [one[f"{label}_rmse"] for label in ("energy", "forces", "stress")] for name, one in found.items()}


@pytest.mark.parametrize("name", RUNS)
def test_a_file_like_the_runs_and_a_clean_one_are_both_read_right(name, clean):
    (file, frames), (settings, changes) = clean, RUNS[name]
    expected, model = pytest.approx(errors(file, written(frames))["frames"], rel=1e-4), of_a_run_with(file, **settings)
    assert errors(model, iter(written(frames, **changes)))["frames"] == expected
    assert errors(model, written(frames))["frames"] == expected
    both = {"like": written(frames, **changes), "clean": written(frames)}
    if "forces_key" in settings:
        with pytest.raises(mlip.UserError, match="give these files one at a time"):
            errors(model, both)
    else:
        assert errors(model, both) == {"like": expected, "clean": expected}


def test_a_setting_for_one_config_type_finds_its_frames_in_a_file_of_another_name(clean):
    file, frames = clean
    model = of_a_run_with(file, forces_sign={"train.xyz@old": -1})
    mixed = written(frames[:3], forces=-1, config_type="old") + written(frames[3:], config_type="new")
    assert errors(model, mixed)["frames"] == pytest.approx(errors(file, written(frames))["frames"], rel=1e-4)


def test_a_model_too_poor_to_tell_refuses_and_gives_both_ways(clean):
    file, frames = clean
    blind = {name: tensor * ("backbone" not in name) for name, tensor in file.tensors.items()}
    blind = dataclasses.replace(file, tensors=blind)
    model, expected = of_a_run_with(blind, forces_sign=-1), errors(blind, written(frames))
    with pytest.raises(mlip.UserError, match=r"If it is not, add data\.forces_sign=null\.") as refusal:
        errors(model, written(frames, forces=-1))
    assert errors(model, written(frames, forces=-1), *shlex.split(str(refusal.value).splitlines()[-1])) == expected
    assert errors(model, written(frames), "data.forces_sign=null") == expected


def test_the_commands_read_a_new_file_in_the_runs_units_and_keys(tmp_path):
    def in_kcal(frames):
        copies = [atoms.copy() for atoms in frames]
        for copy, atoms in zip(copies, frames, strict=True):
            copy.info["E"], copy.arrays["F"] = atoms.get_potential_energy() / KCAL, atoms.get_forces() / KCAL
            copy.info["q"] = copy.info.pop("charge")
        return copies

    old, new = (waters(8, seed, shift=-470.0, charge=0) + waters(8, seed, shift=-458.0, charge=1) for seed in (0, 1))
    for name, frames in {"old": in_kcal(old), "like": in_kcal(new), "clean": new}.items():
        write(tmp_path / f"{name}.xyz", frames)
    settings = ["data.energy_unit=kcal/mol", "data.energy_key=E", "data.forces_key=F", "data.charge_key=q"]
    model = mlip.train(tmp_path / "old.xyz", *TINY, *settings, f"run_dir={tmp_path / 'run'}", "trainer.max_steps=1")
    found = {}
    for name in ("like", "clean"):
        given = [str(model.path), "--datadir", str(tmp_path / f"{name}.xyz"), "--output"]
        assert main(["select", *given, str(tmp_path / f"of_{name}.xyz"), "--count", "16"]) == 0
        assert sum(atoms.info["charge"] for atoms in read(tmp_path / f"of_{name}.xyz", ":")) == 8
        assert main(["calibrate", *given, str(tmp_path / f"{name}.safetensors")]) == 0
        calibrated = mlip.load(tmp_path / f"{name}.safetensors")
        found[name] = mlip.evaluate(calibrated, tmp_path / f"{name}.xyz").errors[name]
    assert found["like"] == pytest.approx(found["clean"], rel=1e-3) and found["like"]["energy_rmse"] < 1


def test_members_that_split_one_file_differently_have_no_test_frames_in_common(clean):
    file, _ = clean
    prints = file.recorded("fingerprints")
    of_more_data, resplit = (
        dataclasses.replace(file, provenance={**file.provenance, "fingerprints": {**prints, name: "another"}})
        for name in ("train", "test")
    )
    assert list(mlip.evaluate([file, of_more_data]).errors) == ["test"]
    with pytest.raises(mlip.UserError, match="give other frames with --datadir"):
        mlip.evaluate([file, resplit])
