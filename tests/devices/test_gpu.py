"""What only a real GPU can show. MLIP_TEST_DEVICE=cpu runs these on the CPU, which checks the tests themselves."""

import json
import os

import numpy as np
import pytest
import torch

import mlip
from benchmarks.trainers import make_trainer, read_config
from mlip.cli.main import main
from mlip.parallel.world import World
from mlip.training.trainer import Trainer
from tests.samples import TINY, difference, mixed_frames, train, weights

DEVICE = os.environ.get("MLIP_TEST_DEVICE") or ("cuda" if torch.cuda.is_available() else None)
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not DEVICE, reason="there is no GPU")]
needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="it has no form for a CPU")

EXACT = ["trainer.max_steps=4", "trainer.precision=float64", "optimizer.lr=0.001"]


@pytest.fixture(scope="module")
def on_cpu(small_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("on_cpu")
    assert train(small_data, folder, *EXACT, "trainer.device=cpu") == 0
    return folder


@pytest.mark.parametrize("layout", ["ddp", "fsdp1", "fsdp2"])
def test_training_gives_the_model_that_a_cpu_gives(layout, on_cpu, small_data, tmp_path):
    assert train(small_data, tmp_path, *EXACT, f"trainer.device={DEVICE}", f"parallel={layout}") == 0
    assert difference(weights(tmp_path), weights(on_cpu)) < 1e-7


@pytest.mark.parametrize("rounding", ["trainer.precision=bf16", "trainer.tf32=true"])
def test_low_precision_trains_and_stays_out_of_validation(rounding, small_data, tmp_path):
    assert train(small_data, tmp_path, "trainer.max_epochs=10", f"trainer.device={DEVICE}", rounding) == 0
    found = json.loads((tmp_path / "metrics.json").read_text())["test"]["forces_rmse"]
    exact = mlip.evaluate(mlip.load(tmp_path, device="cpu", dtype="float64"), small_data / "test.xyz")
    assert found == pytest.approx(exact.errors["test"]["forces_rmse"], rel=2e-5)
    losses = np.genfromtxt(tmp_path / "metrics.csv", delimiter=",", names=True)["train_loss"]
    assert losses[-1] < 0.8 * losses[0]


def test_the_calculator_gives_what_it_gives_on_a_cpu(on_cpu):
    here, there = (mlip.MLIPCalculator(on_cpu, device=device, dtype="float64") for device in ("cpu", DEVICE))
    for atoms in mixed_frames(7):
        for calculator in (here, there):
            calculator.calculate(atoms)
        for name, expected in here.results.items():
            np.testing.assert_allclose(there.results[name], expected, rtol=0, atol=1e-9)


def test_compiled_and_replayed_steps_equal_uncompiled_ones(small_data, caplog, monkeypatch):
    if DEVICE == "cpu":  # other tests run Inductor there
        monkeypatch.setattr("mlip.models.compile.compiled.BACKEND", "aot_eager")

    def trained(device, *overrides):
        config = read_config(
            ["--datadir", str(small_data), *TINY, *EXACT, "model=schnet", "model.layers=1", *overrides]
        )
        trainer = make_trainer(config, World(device=torch.device(device)))
        for done in range(12):
            trainer.step(done, 1.0)
        return trainer, {name: tensor.cpu() for name, tensor in trainer.model({}).tensors.items()}

    trainer, found = trained(DEVICE, "trainer.compile=true")
    assert trainer.passes.is_compiled and "failed" not in caplog.text
    assert DEVICE == "cpu" or 0 < trainer.passes.graphs.count < 12
    assert difference(found, trained("cpu")[1]) < 1e-7


@needs_cuda
def test_a_step_waits_once(small_data, tmp_path, monkeypatch, recwarn):
    step, waits = Trainer.step, []

    def watched(*arguments):
        recwarn.clear()
        torch.cuda.set_sync_debug_mode("warn")
        result = step(*arguments)
        torch.cuda.set_sync_debug_mode("default")
        waits.append(sum("called a synchronizing" in str(warning.message) for warning in recwarn))
        return result

    monkeypatch.setattr(Trainer, "step", watched)
    assert train(small_data, tmp_path, "trainer.max_steps=10") == 0
    assert max(waits[1:]) <= 1, waits


def test_the_doctor_passes_the_machine(tmp_path):
    assert main(["doctor", f"trainer.device={DEVICE}", f"run_dir={tmp_path / 'run'}"]) == 0


def test_heads_charges_and_electrostatics_give_the_model_that_a_cpu_gives(conditioned_data, tmp_path):
    for name, device in {"here": "cpu", "there": DEVICE}.items():
        assert (
            train(conditioned_data, tmp_path / name, *EXACT, "model.electrostatics=true", f"trainer.device={device}")
            == 0
        )
    assert difference(weights(tmp_path / "here"), weights(tmp_path / "there")) < 1e-7
