"""Test what a trained model says of its labels, and what a run says of a loss weight with no label."""

import json
import shlex
import shutil

import ase.io
import numpy as np
import pytest
import torch
from ase import units

from mlip.audit.plausibility.groups import GROUPINGS
from mlip.cli.main import main
from mlip.config.schema import DataConfig
from mlip.core.quantities import QUANTITIES
from mlip.evaluation.label_audit.audit import MOST_FRAMES, audit_by_model
from mlip.inference.engine import Capabilities
from mlip.inference.select import select_engine
from mlip.models.spec import Reach
from mlip.parallel.world import World
from mlip.preparation.prepare import prepare
from tests.audit.spoiling import as_settings, differences
from tests.data.samples import labelled, molecules, write
from tests.paths import CASES, ROOT
from tests.samples import train

COPPER_GOLD = ROOT / "data/copper_gold"
NO_STRESS = CASES / "stress_weight_no_labels.xyz"
SWAPPED = [0, 1, 2, 4, 3, 5]
BUDGET = ["trainer.max_epochs=2", "model.width=16"]


def spoiled(path, label, change, is_spoiled=lambda kind: kind == "pure"):
    frames = ase.io.read(path, ":")
    for atoms in frames:
        if is_spoiled(atoms.info["config_type"]):
            atoms.calc.results[label] = change(atoms.calc.results[label], atoms)
    return frames


def audited(engine, structures):
    return list(map(str, audit_by_model(engine, prepare(DataConfig(), 4.0, structures), World(), 1000)))


def doubts(folder):
    return [one for one in json.loads((folder / "verdict.json").read_text())["findings"] if "far better" in one["text"]]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Train on swapped stresses, which only the trained model is given the chance to find."""
    folder = tmp_path_factory.mktemp("swapped")
    write(folder / "train.xyz", spoiled(COPPER_GOLD / "train.xyz", "stress", lambda stress, _: stress[SWAPPED]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mlip.preparation.survey.audit_labels", lambda *_: [])
        assert train(folder / "train.xyz", folder / "run", *BUDGET) == 0
    return folder / "run"


@pytest.fixture(scope="module")
def engine(run):
    return select_engine(run, "cpu", "float32")


@pytest.fixture(scope="module")
def clean():
    return prepare(DataConfig(path=str(COPPER_GOLD / "train.xyz")), 4.0).frames


def test_a_proven_misreading_fails_the_verdict_of_the_run_and_of_later_evaluations(run, tmp_path):
    model = shutil.copy(run / "model.safetensors", tmp_path)
    assert main(["evaluate", model, "--datadir", str(COPPER_GOLD / "test.xyz"), "--output", str(tmp_path / "a")]) == 0
    for folder in (run, tmp_path / "a"):
        (doubt,), verdict = doubts(folder), json.loads((folder / "verdict.json").read_text())
        assert "train.xyz (config_type=pure) fit the model far better with yz and xz swapped" in doubt["text"]
        assert verdict["level"] == verdict["checks"]["labels"]["level"] == doubt["level"] == "fail"
        assert (doubt["name"], doubt["mend"]) == ("stress_order", ["data.stress_order={pure:[xx,yy,zz,xz,yz,xy]}"])
        assert doubt["mend"][0] in (folder / "report.html").read_text()
    assert doubt["mend"][0] in (run / "train.log").read_text()


def test_a_fine_tune_of_such_a_model_is_cautioned(run, tmp_path):
    assert train(COPPER_GOLD / "test.xyz", tmp_path, f"init_from={run}", "model.width=16", "trainer.max_steps=1") == 0
    (doubt,) = doubts(tmp_path)
    assert (doubt["name"], doubt["level"]) == ("starting_model", "caution")


def test_sound_labels_give_no_warning(engine):
    assert audited(engine, {name: ase.io.read(COPPER_GOLD / f"{name}.xyz", ":") for name in ("train", "test")}) == []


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
def test_each_mistake_is_named_with_its_mend(engine, clean, label, change, words):
    structures = {"train": spoiled(COPPER_GOLD / "train.xyz", label, change)}
    (doubt,) = audited(engine, structures)
    if "x and y" in words:
        assert "Mend them in the file" in doubt
    else:
        settings = as_settings(shlex.split(doubt.partition("To mend it, add:")[2]))
        assert differences(prepare(DataConfig(**settings), 4.0, structures).frames, clean) == []
    assert doubt.startswith(f"The {QUANTITIES[label].noun} labels of train (config_type=pure)")
    assert f"far better {words}" in doubt


def test_small_files_are_judged_together(engine):
    frames = spoiled(COPPER_GOLD / "train.xyz", "stress", lambda stress, _: -stress)
    (doubt,) = audited(engine, {f"run{n:03}": frames[n : n + 2] for n in range(0, len(frames), 2)})
    assert " more (config_type=pure) fit the model far better with the other sign" in doubt


def test_the_number_of_ranks_changes_nothing(engine):
    frames = spoiled(COPPER_GOLD / "train.xyz", "stress", lambda stress, _: stress[SWAPPED])
    dataset, sent = prepare(DataConfig(), 4.0, {"train": frames}), {}

    class OneAfterAnother(World):
        def gather(self, value):
            sent[self.rank] = value
            return [sent[rank] for rank in sorted(sent)]

    *_, of_last_rank = [audit_by_model(engine, dataset, OneAfterAnother(rank, 3), 50) for rank in range(3)]
    assert all(sent.values()) and len(of_last_rank) == 1
    assert of_last_rank == audit_by_model(engine, dataset, World(), 50)


def test_a_barely_trained_model_gives_no_warning(tmp_path):
    assert train(COPPER_GOLD, tmp_path, "trainer.max_steps=2", "optimizer=adamw") == 0
    assert doubts(tmp_path) == []


class PointCharges:
    """This engine predicts the dipoles of `polar`, and counts the frames that it is asked for."""

    capabilities, frames = Capabilities((1, 8), Reach(4.0, 1), frozenset({"dipole"}), extras=("dipole",)), 0

    def compute(self, system, outputs):
        batch = system.batch
        self.frames += len(batch.sizes)
        charges = torch.where(batch.numbers == 8, -0.8, 0.4)
        return {"dipole": batch.sum_by_frame(charges[:, None] * batch.positions).numpy()}


def polar(count, seed, factor=1.0):
    frames = molecules(count, seed, "H2O")
    return [labelled(one, energy=0.0, dipole=factor * np.array([-0.8, 0.4, 0.4]) @ one.positions) for one in frames]


def test_dipoles_in_debye():
    (doubt,) = audited(PointCharges(), {"right": polar(12, 0), "wrong": polar(12, 1, 1 / units.Debye)})
    assert doubt.startswith("The dipole labels of wrong fit the model far better as Debye")
    assert doubt.endswith("'data.dipole_unit={wrong:Debye}'")


def test_a_model_that_fits_nothing_is_no_witness_of_a_unit():
    assert audited(PointCharges(), {"one": polar(12, 0, 1 / units.Debye), "two": polar(12, 1, 1 / units.Debye)}) == []


def test_the_sample_is_bounded():
    model = PointCharges()
    audited(model, {"large": polar(100, 0)} | {f"small{n}": polar(8, n + 1) for n in range(32)})
    assert model.frames == MOST_FRAMES + (GROUPINGS[0][1] - 1) * 8 + MOST_FRAMES


def test_a_typed_loss_weight_with_no_label(tmp_path, caplog):
    words = "loss.stress=10 has no effect, since no frame that is trained on has that label"
    assert train(NO_STRESS, tmp_path, "trainer.max_steps=1", "loss.stress=10", "loss.forces=2", "loss.dipole=0") == 0
    assert words in (tmp_path / "train.log").read_text() and caplog.text.count("has no effect") == 1
    caplog.clear()
    assert train(NO_STRESS, tmp_path, "trainer.max_steps=2") == 0  # it inherits the weight
    assert "Resuming" in caplog.text and "has no effect" not in caplog.text
