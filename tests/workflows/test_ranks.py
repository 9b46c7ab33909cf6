"""Two ranks equal one process in a run that fine-tunes on dirty data, with replay, and calibrates; or has a teacher."""

from collections import Counter

import ase.io
import numpy as np
import pytest
from ase.constraints import FixAtoms

from mlip.cli.main import main
from mlip.models.file.model_file import read_model
from tests.faults import finished
from tests.samples import arguments, difference, weights
from tests.workflows.alloys import alloys
from tests.workflows.teachers import taught_by

DIRTY = ["data.mask_fixed_atoms=true", "data.config_type_weights={odd:3,even:1}", "data.drop_outliers=true"]
EXACT = ["trainer.max_steps=6", "trainer.precision=float64", "trainer.device=cpu", "data.max_atoms=6"]


@pytest.fixture(scope="module")
def command(alloy_model, tmp_path_factory):
    """Return a function that gives the command for a run folder. The new frames have a new element and a new head."""
    data = tmp_path_factory.mktemp("dirty")
    for seed, name in enumerate(("train", "valid", "test")):
        frames = alloys("Cu3Au", "CuAu2Ag", seed=seed)[: 12 if name == "train" else 3]
        for index, atoms in enumerate(frames):
            atoms.info |= {"config_type": "odd" if index % 2 else "even", "config_weight": int(index != 2)}
            atoms.set_constraint(FixAtoms(range(index % 3)))
            atoms.calc.results["forces"][: index % 3] = 0
        ase.io.write(data / f"{name}.xyz", frames)
    tuning = [f"init_from={alloy_model}", f"replay={alloy_model.with_name('train.xyz')}", "data.head=new"]
    return lambda folder, *more: ["train", *arguments(data, folder, *tuning, *DIRTY, *EXACT, *more)]


@pytest.fixture(scope="module")
def one(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one")
    assert main(command(folder)) == 0
    return folder


def validation(run):
    return np.genfromtxt(run / "metrics.csv", delimiter=",", skip_header=1, ndmin=2)[:, 4:]


def uncertainties(run):
    frames = ase.io.read(run / "predictions.xyz", ":")
    return np.concatenate([atoms.arrays["MLIP_forces_uncertainty"] for atoms in frames])


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ddp", "fsdp1", "fsdp2"])
def test_two_ranks_give_the_rate_the_model_and_the_uncertainty_of_one(layout, command, one, tmp_path):
    words = command(two := tmp_path / "run", f"parallel={layout}")
    job = finished(words, words, logs=tmp_path)
    assert job.statuses() == [0, 0], job.log()
    ours, theirs = read_model(two), read_model(one)
    assert ours.provenance["optimizer"]["lr"] == theirs.provenance["optimizer"]["lr"] < 0.008
    assert ours.provenance["step"] == theirs.provenance["step"] and len(ours.spec.conditions.heads) == 2
    for folder in (".", "checkpoints/step-6"):
        assert difference(weights(two / folder), weights(one / folder)) < 1e-8
    assert "replay" in (two / "metrics.csv").read_text()
    np.testing.assert_allclose(validation(two), validation(one), rtol=1e-7)
    assert difference(ours.uncertainty.tensors(), theirs.uncertainty.tensors()) < 1e-6
    np.testing.assert_allclose(uncertainties(two), uncertainties(one), rtol=1e-6)


@pytest.mark.slow
def test_ranks_that_mask_other_labels_are_refused(command, tmp_path):
    words = command(tmp_path / "run")
    job = finished(words, [*words, "data.mask_fixed_atoms=false", "data.accept=[fixed_zeros]"], logs=tmp_path)
    assert job.statuses() == [2, 2]
    assert "data.mask_fixed_atoms: rank 0 has True" in job.log() and "data (test): rank 0" in job.log()


@pytest.fixture(scope="module")
def taught(alloy_model, tmp_path_factory):
    """Return the command of a fine-tune with a teacher and no named replay, and the folder of its run on one rank."""
    data = tmp_path_factory.mktemp("taught")
    ase.io.write(data / "train.xyz", alloys("Cu3Au")[:3])

    def command(folder, *more, **options):
        settings = f"init_from={alloy_model}", *taught_by(**options), *EXACT, *more
        return ["train", *arguments(data / "train.xyz", folder, *settings)]

    assert main(command(data / "one")) == 0
    return command, data / "one"


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["fsdp1", "fsdp2"])
def test_two_ranks_share_a_teachers_work_and_give_the_model_of_one(layout, taught, tmp_path):
    (command, one), two, calls = taught, tmp_path / "run", tmp_path / "calls"
    words = command(two, f"parallel={layout}", calls=calls)
    job = finished(words, words, logs=tmp_path)
    assert job.statuses() == [0, 0], job.log()
    fewer, more = sorted(Counter(calls.read_text().split()).values())
    assert 10 < fewer <= more <= fewer + 2
    for kind in ("teacher", "replay"):
        assert next(two.glob(f"{kind}-*.traj")).read_bytes() == next(one.glob(f"{kind}-*.traj")).read_bytes()
    assert difference(weights(two / "checkpoints/step-6"), weights(one / "checkpoints/step-6")) < 1e-8
    np.testing.assert_allclose(validation(two), validation(one), rtol=1e-7)
