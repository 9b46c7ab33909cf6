"""A host program's setting of TF32 changes no result."""

import threading

import numpy as np
import pytest
import torch

import mlip
from mlip.graph.batch import build_batch
from mlip.inference.engine import System
from mlip.inference.select import select_engine
from mlip.models.file.model_file import read_model
from mlip.nn.spherical import Sphere
from mlip.system.torch_state import full_precision, tf32
from tests.devices.rounding import Emulation, defaults_restored, settings
from tests.integrations.tiny import alloy, tiny_model

GPU = torch.device("cuda")


@pytest.mark.parametrize("level", ["high", "medium"])
@defaults_restored()
def test_a_host_that_rounds_changes_no_result_and_keeps_its_setting(level, tmp_path):
    path, atoms = tiny_model(tmp_path / "model.safetensors", name="tesseral"), alloy()
    model, batch = mlip.load(path), build_batch([atoms], 4.0)

    def results():
        as_in_lammps = select_engine(path, "cpu", "float32").compute(System(batch), {"forces"})["forces"]
        of_calculator = model.calculator().get_forces(atoms)
        return as_in_lammps, of_calculator, model.predict(atoms)["forces"], model.hessian(atoms[:2])

    with Emulation():
        expected = results()
        torch.set_float32_matmul_precision(level)
        before, found, unguarded = settings(), results(), read_model(path).potential()(batch)["forces"].numpy()
    assert (settings(), torch.get_float32_matmul_precision()) == (before, level)
    assert np.abs(unguarded - expected[0]).max() > 1e-5  # the emulation does bite
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("max_l", [2, 3])
def test_training_with_tf32_rounds_neither_the_harmonics_nor_their_gradient(max_l):
    directions = torch.nn.functional.normalize(torch.randn(200, 3, generator=torch.Generator().manual_seed(0)))

    def harmonics(dtype):
        values = Sphere(max_l).harmonics(variable := directions.to(dtype).requires_grad_())
        assert values.dtype == dtype
        return torch.cat([values, torch.autograd.grad(values.sum(), variable)[0]], 1).detach()

    with Emulation(), tf32(True, GPU):
        found = harmonics(torch.float32)
    np.testing.assert_allclose(found, harmonics(torch.float64), atol=1e-5)


@defaults_restored()
def test_threads_that_overlap_get_full_precision_and_leave_the_hosts_setting():
    torch.backends.fp32_precision = "tf32"
    entered, may_leave, seen = threading.Event(), threading.Event(), []

    def predict():
        with full_precision():
            entered.set()
            may_leave.wait(10)
            seen.append(settings())

    with tf32(True, GPU):
        (thread := threading.Thread(target=predict)).start()
        entered.wait(10)
        seen.append(settings())
    may_leave.set()
    thread.join()
    assert seen == [["ieee", "ieee"]] * 2 and settings() == ["tf32", "tf32"]
    torch.backends.fp32_precision = "ieee"
    assert settings() == ["ieee", "ieee"]
