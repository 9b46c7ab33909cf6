"""tests/plugin, installed with pip into a folder of its own."""

import csv
import dataclasses
import os
import shutil
import sys

import ase.io
import numpy as np
import pytest
import torch
from ase.calculators.fd import calculate_numerical_forces
from torch import nn

import mlip
from mlip.cli.main import main
from mlip.core.registry import ARCHITECTURES
from mlip.models.file.model_file import read_model
from mlip.plugins import Backbone, Envelope
from tests.ranks import ROOT, run, run_ranks
from tests.samples import arguments, difference, mixed_frames, train, weights, write_data
from tests.workflows.runs import signal_at

OWN = ["model=fourier", "model.frequencies=5", "loss=huber", "loss.delta=0.5"]
# The last batch of an epoch has one frame, which leaves a rank with no atoms.
SETTINGS = [*OWN, "trainer.max_steps=6", "trainer.precision=float64", "optimizer=adamw", "data.batch_size=13"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(ROOT / "tests/plugin", folder / "source")
    result = run(
        [sys.executable, "-m", "pip", "install", "--no-index", "--no-build-isolation", "-t", folder / "site", source]
    )
    assert result.returncode == 0, result.stderr
    return folder / "site"


@pytest.fixture
def installed(site, monkeypatch):
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)


@pytest.fixture(scope="module")
def alone(site, small_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        assert train(small_data, folder, *SETTINGS, "seed=1") == 0
    return folder


@pytest.mark.parametrize("strategy", ["fsdp2", pytest.param("fsdp1", marks=pytest.mark.slow)])
def test_two_sharded_ranks_train_what_one_process_does_and_the_file_loads(
    strategy, installed, alone, small_data, tmp_path
):
    words = arguments(small_data, tmp_path / "run", *SETTINGS, "seed=1", f"parallel={strategy}", "trainer.device=cpu")
    run_ranks(2, "train.py", *words, logs=tmp_path / "logs")
    assert difference(weights(tmp_path / "run"), weights(alone)) < 1e-10
    file = read_model(tmp_path / "run")
    assert (file.spec.arguments.frequencies, file.provenance["loss"]["delta"]) == (5, 0.5)
    atoms = mixed_frames(1, seed=7)[0]
    atoms.calc = mlip.load(tmp_path / "run", dtype="float64").calculator()
    assert np.abs(atoms.get_forces()).max() > 1e-3
    np.testing.assert_allclose(atoms.get_forces(), calculate_numerical_forces(atoms, 1e-5), atol=1e-6)


def test_a_persistent_buffer_is_saved_and_not_drawn_again(installed, alone):
    file = read_model(alone)
    assert file.potential("float64").backbone.frequencies.equal(weights(alone)["backbone.frequencies"])
    assert not type(file.potential())(file.spec, "float64").backbone.frequencies.equal(
        file.tensors["backbone.frequencies"]
    )


def test_the_plugins_loss_is_the_one_that_is_used(installed, alone, small_data):
    frames = ase.io.read(small_data / "valid.xyz", ":")
    errors = {"energy": [], "forces": [], "stress": []}
    for atoms, found in zip(frames, mlip.load(alone, dtype="float64").predict(frames), strict=True):
        for label, reference in atoms.calc.results.items():
            errors[label] += list(np.atleast_2d(found[label] - reference) / (len(atoms) if label == "energy" else 1))
    sizes = [np.abs(rows) for rows in errors.values()]
    expected = np.dot([1, 2, 1], [np.where(size < 0.5, size**2, size - 0.25).sum(1).mean() for size in sizes])
    with (alone / "metrics.csv").open() as file:
        assert min(float(row["valid_loss"]) for row in csv.DictReader(file)) == pytest.approx(expected, rel=1e-8)


def test_a_stopped_run_resumes_from_its_record_alone(installed, alone, small_data, tmp_path, monkeypatch):
    signal_at(monkeypatch, 3)
    assert train(small_data, tmp_path, *SETTINGS, "seed=1") == 75
    assert main(["train", f"run_dir={tmp_path}", "loss.delta=0.4"]) == 2
    assert main(["train", f"run_dir={tmp_path}", "model.frequencies=5"]) == 0
    assert difference(weights(tmp_path), weights(alone)) == 0


@pytest.mark.parametrize("mode", ["full", "readout", "lora"])
def test_fine_tuning_adds_an_element_to_a_plain_embedding(mode, installed, alone, tmp_path):
    data = write_data(tmp_path / "data", elements=("Cu", "Ag"))
    model = mlip.train(
        data, f"init_from={alone}", f"run_dir={tmp_path / 'run'}", f"finetune={mode}", "trainer.max_steps=3"
    )
    assert model.elements == ("Cu", "Au", "Ag")
    before, after = weights(alone), weights(tmp_path / "run/checkpoints/step-3")
    moved = {
        name
        for name in before
        if before[name].shape == after[name].shape and not torch.allclose(before[name].float(), after[name].float())
    }
    assert ("backbone.blocks.0.filter.weight" in moved) == (mode != "readout")
    assert "backbone.readout.weight" in moved and "backbone.frequencies" not in moved


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("model=fourier model.frequencies=0", "at least 1"),
        ("model=fourier model.width=0", "at least 1"),
        ("model=fourier model.frequency=3", "did you mean model.frequencies"),
        ("model=fourier model.base_width=4", "roles that μP needs"),
        ("model.frequencies=3", "unknown key model.frequencies"),
        ("model=furier", "fourier, painn"),
        ("loss=hubert", "absolute, huber"),
        ("loss.delta=1", "unknown key loss.delta"),
    ],
)
def test_mistakes_in_a_plugins_keys_are_named(words, message, installed, small_data, tmp_path, capsys):
    assert train(small_data, tmp_path, *words.split()) == 2
    assert message in capsys.readouterr().err


def test_a_file_whose_plugin_is_missing_names_it(alone):
    with pytest.raises(mlip.UserError, match="'fourier' comes from the plugin 'mlip-example'") as caught:
        mlip.load(alone)
    assert "damaged" not in str(caught.value)


def test_a_file_from_a_newer_version_of_the_plugin_says_so(installed, alone, tmp_path):
    file = read_model(alone)
    dataclasses.replace(file, spec=dataclasses.replace(file.spec, version=2)).save(tmp_path / "newer.safetensors")
    with pytest.raises(mlip.UserError, match="install a newer mlip-example"):
        mlip.load(tmp_path / "newer.safetensors")


def test_a_plugin_that_cannot_be_imported_is_named(installed, alone, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlip_example", None)
    with pytest.raises(mlip.UserError, match="fourier of mlip-example cannot be loaded"):
        mlip.load(alone)


class Tied(Backbone):
    """With no blocks and no readout, a matrix that two layers share, and weights that are no matrices."""

    def __init__(self, spec):
        super().__init__(spec)
        self.first, self.second = nn.Linear(spec.width, spec.width), nn.Linear(spec.width, spec.width)
        self.second.weight = self.first.weight
        self.rates = nn.Parameter(torch.rand(len(spec.elements), 1, spec.width))
        self.scale = nn.Parameter(torch.tensor(0.1))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, species, neighborhood):
        self.calls += self.training
        squares = neighborhood.edge_vectors.square().sum(2, keepdim=True) / self.spec.arguments.cutoff**2
        density = (torch.exp(-self.rates[species] * squares) * Envelope()(squares)).sum(1)
        features = self.second(self.first(density).tanh())
        return {
            "energies": self.scale * features.sum(1),
            "descriptors": features,
            "density": density,
            "dipole": density,
        }


def test_tied_weights_a_changing_buffer_and_a_further_output_survive_a_resume(small_data, tmp_path, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES.built_in, "tied", f"{__name__}:Tied")
    settings = ["model.name=tied", "trainer.max_steps=4"]
    assert train(small_data, tmp_path / "whole", *settings) == 0
    signal_at(monkeypatch, 2)
    assert [train(small_data, tmp_path / "run", *settings) for _ in range(2)] == [75, 0]
    found = weights(tmp_path / "run")
    assert difference(found, weights(tmp_path / "whole")) == 0
    assert found["backbone.calls"] == 4 and found["backbone.first.weight"].equal(found["backbone.second.weight"])
    results = mlip.load(tmp_path / "run").predict(mixed_frames(1)[0])
    assert results["density"].shape == results["dipole"].shape == (2, 8)  # also under the name of a quantity
    with pytest.raises(mlip.UserError, match="nothing for finetune=readout"):
        mlip.train(small_data, f"init_from={tmp_path / 'run'}", f"run_dir={tmp_path / 'tuned'}", "finetune=readout")

    monkeypatch.setattr(Tied, "forward", lambda self, species, _: {"energies": self.scale * species[:, None]})
    with pytest.raises(mlip.UserError, match=r"shape \[atoms\]"):
        mlip.load(tmp_path / "run").predict(mixed_frames(1))


def test_an_architecture_that_knows_nothing_of_heads_tells_them_apart(installed, conditioned_data, tmp_path):
    assert train(conditioned_data, tmp_path, "model=fourier", "trainer.max_steps=3") == 0
    model, atoms = mlip.load(tmp_path, dtype="float64"), mixed_frames(1, seed=7)[0]
    first, second = (model.predict(atoms, head=head)["forces"] for head in model.heads)
    assert np.abs(first - second).max() > 1e-5
