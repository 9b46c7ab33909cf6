"""What a trained model says of its labels, and what a run says of a loss weight with no label."""

from pathlib import Path

import ase.io
import numpy as np
import pytest
import torch
from ase import units

from mlip.cli.main import main
from mlip.config.schema import DataConfig
from mlip.data.dataset import survey_dataset
from mlip.interfaces.committee import Committee
from mlip.parallel.world import World
from mlip.quantities import QUANTITIES
from mlip.training.label_audit import GROUPINGS, MOST_FRAMES, audit_by_model
from tests.data.samples import labelled, molecules, write
from tests.samples import train

ROOT = Path(__file__).parents[2]
COPPER_GOLD, PUBLIC = ROOT / "data/copper_gold", ROOT.parent / "shared/datasets"
NO_STRESS = ROOT / "tests/data/cases/stress_weight_no_labels.xyz"
SWAPPED = [0, 1, 2, 4, 3, 5]
BUDGET = ["trainer.max_epochs=2", "model.width=16"]


def spoiled(path, label, change, is_spoiled=lambda kind: kind == "pure"):
    frames = ase.io.read(path, ":")
    for atoms in frames:
        if is_spoiled(atoms.info["config_type"]):
            atoms.calc.results[label] = change(atoms.calc.results[label], atoms)
    return frames


def audited(committee, structures):
    return audit_by_model(committee, survey_dataset(DataConfig(), 4.0, structures), World(), 1000)


def doubts(run):
    return [
        line.partition("WARNING ")[2] for line in (run / "train.log").read_text().splitlines() if "far better" in line
    ]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("swapped")
    write(folder / "train.xyz", spoiled(COPPER_GOLD / "train.xyz", "stress", lambda stress, _: stress[SWAPPED]))
    assert train(folder / "train.xyz", folder / "run", *BUDGET) == 0
    return folder / "run"


@pytest.fixture(scope="module")
def committee(run):
    return Committee(run, "cpu", "float32")


def test_a_run_ends_with_the_group_and_the_swapped_components(run):
    (doubt,) = doubts(run)
    assert "stress labels of train.xyz (config_type=pure) fit the model far better with yz and xz swapped" in doubt
    assert doubt in (run / "train.log").read_text().splitlines()[-2]


def test_sound_labels_give_no_warning(committee):
    assert audited(committee, {name: ase.io.read(COPPER_GOLD / f"{name}.xyz", ":") for name in ("train", "test")}) == []


@pytest.mark.parametrize(
    ("label", "change", "words"),
    [
        ("stress", lambda stress, _: stress[[0, 1, 2, 5, 3, 4]], "in the order xx yy zz xy yz xz"),
        ("stress", lambda stress, _: stress[[0, 5, 4, 1, 3, 2]], "in the order xx xy xz yy yz zz"),
        ("stress", lambda stress, _: -stress, "with the other sign:"),
        ("stress", lambda stress, _: stress / units.GPa, "as GPa"),
        ("stress", lambda stress, _: stress * -1602.18, "as a pressure in kbar"),
        ("stress", lambda stress, atoms: -stress * atoms.get_volume(), "as a virial:"),
        ("forces", lambda forces, _: -forces, "with the other sign"),
        ("forces", lambda forces, _: forces[:, [1, 0, 2]], "with x and y swapped"),
        ("forces", lambda forces, _: forces / -51.42, "as a gradient in Hartree/Bohr"),
        ("energy", lambda energy, _: energy * 96.49, "as kJ/mol"),
    ],
)
def test_each_mistake_is_named(committee, label, change, words):
    (doubt,) = audited(committee, {"train": spoiled(COPPER_GOLD / "train.xyz", label, change)})
    assert doubt.startswith(f"The {QUANTITIES[label].noun} labels of train (config_type=pure)")
    assert f"far better {words}" in doubt


def test_small_files_are_judged_together(committee):
    frames = spoiled(COPPER_GOLD / "train.xyz", "stress", lambda stress, _: -stress)
    (doubt,) = audited(committee, {f"run{n:03}": frames[n : n + 2] for n in range(0, len(frames), 2)})
    assert " more (config_type=pure) fit the model far better with the other sign" in doubt


def test_the_number_of_ranks_changes_nothing(committee):
    frames = spoiled(COPPER_GOLD / "train.xyz", "stress", lambda stress, _: stress[SWAPPED])
    dataset, sent = survey_dataset(DataConfig(), 4.0, {"train": frames}), {}

    class OneAfterAnother(World):
        def gather(self, value):
            sent[self.rank] = value
            return [sent[rank] for rank in sorted(sent)]

    *_, of_last_rank = [audit_by_model(committee, dataset, OneAfterAnother(rank, 3), 50) for rank in range(3)]
    assert all(sent.values()) and len(of_last_rank) == 1
    assert of_last_rank == audit_by_model(committee, dataset, World(), 50)


def test_a_barely_trained_model_gives_no_warning(tmp_path):
    assert train(COPPER_GOLD, tmp_path, "trainer.max_steps=2", "optimizer=adamw") == 0
    assert doubts(tmp_path) == []


class PointCharges:
    """Predicts the dipoles of `polar`, and counts the frames that it is asked for."""

    extras, frames = ("dipole",), 0

    def __call__(self, batch):
        self.frames += len(batch.sizes)
        return {"dipole": batch.sum_by_frame(torch.where(batch.numbers == 8, -0.8, 0.4)[:, None] * batch.positions)}


def polar(count, seed, factor=1.0):
    frames = molecules(count, seed, "H2O")
    return [labelled(one, energy=0.0, dipole=factor * np.array([-0.8, 0.4, 0.4]) @ one.positions) for one in frames]


def test_dipoles_in_debye():
    (doubt,) = audited(PointCharges(), {"right": polar(12, 0), "wrong": polar(12, 1, 1 / units.Debye)})
    assert doubt.startswith("The dipole labels of wrong fit the model far better as Debye")


def test_a_model_that_fits_nothing_is_no_witness_of_a_unit():
    assert audited(PointCharges(), {"one": polar(12, 0, 1 / units.Debye), "two": polar(12, 1, 1 / units.Debye)}) == []


def test_the_sample_is_bounded():
    model = PointCharges()
    audited(model, {"large": polar(100, 0)} | {f"small{n}": polar(6, n + 1) for n in range(32)})
    assert model.frames == MOST_FRAMES + (GROUPINGS[0][1] - 1) * 6 + MOST_FRAMES


def test_a_typed_loss_weight_with_no_label(tmp_path, caplog):
    words = "loss.stress=10 has no effect, since no frame that is trained on has that label"
    assert train(NO_STRESS, tmp_path, "trainer.max_steps=1", "loss.stress=10", "loss.forces=2", "loss.dipole=0") == 0
    assert words in (tmp_path / "train.log").read_text() and caplog.text.count("has no effect") == 1
    caplog.clear()
    assert train(NO_STRESS, tmp_path, "trainer.max_steps=2") == 0  # it inherits the weight
    assert "Resuming" in caplog.text and "has no effect" not in caplog.text


@pytest.mark.slow
@pytest.mark.skipif(not PUBLIC.is_dir(), reason="the public data sets are not beside the checkout")
def test_silicon_with_two_components_swapped_in_most_groups(tmp_path):
    for name in ("train.xyz", "test.xyz"):
        frames = spoiled(PUBLIC / "silicon" / name, "stress", lambda s, _: s[SWAPPED], lambda kind: kind != "Elastic")
        write(tmp_path / "data" / name, frames)
    words = [f"run_dir={tmp_path / 'run'}", "trainer.max_epochs=3", "model.width=16"]
    assert main(["train", "--datadir", str(tmp_path / "data"), *words]) == 0
    (doubt,) = doubts(tmp_path / "run")
    assert "with yz and xz swapped" in doubt and "AIMD-NVT" in doubt and "Elastic" not in doubt
