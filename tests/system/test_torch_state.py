"""The API inside a program that has settings of its own."""

import contextlib
import io
import logging
import os
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import hydra
import numpy as np
import pytest
import torch
from hydra.core.config_store import ConfigStore

import mlip
from mlip.evaluation.plots import Chart
from mlip.system import allocator, torch_state
from tests.integrations.tiny import alloy
from tests.ranks import ROOT, run
from tests.samples import TINY, mixed_frames

SHORT = [*TINY, "trainer.max_steps=3"]


def use_everything(folder):
    frames, atoms = mixed_frames(), alloy()
    first = mlip.train(frames, *SHORT, f"run_dir={folder}/first", "trainer.tf32=true")
    model = mlip.train(frames, *SHORT, f"run_dir={folder}/tuned", f"init_from={first.path}", "finetune=lora")
    results = [model.predict(atoms)["forces"], model.descriptors(atoms), model.hessian(atoms[:3])]
    results.append(mlip.MLIPCalculator(model.path).get_stress(atoms.repeat(4)))
    return [*results, mlip.evaluate(model, frames).errors["frames"]["forces_rmse"]]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    with mock.patch.object(Chart, "image", lambda _: ""):
        return use_everything(tmp_path_factory.mktemp("plain"))


def assert_equal(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
        assert torch.get_default_dtype() == dtype
    finally:
        torch.set_default_dtype(torch.float32)


HOSTS = {
    "no_grad, float64": lambda: (torch.no_grad(), default_dtype(torch.float64)),
    "inference_mode, autocast": lambda: (torch.inference_mode(), torch.autocast("cpu")),
    "bfloat16, meta device": lambda: (default_dtype(torch.bfloat16), torch.device("meta")),
}


@pytest.mark.parametrize("host", HOSTS)
def test_the_hosts_torch_settings_change_no_digit(host, expected, tmp_path):
    first, second = HOSTS[host]()
    with first, second:
        assert_equal(use_everything(tmp_path), expected)


@pytest.mark.slow
def test_inside_hydra_both_configs_stay_their_own(expected, tmp_path, monkeypatch):
    (tmp_path / "config.yaml").write_text("defaults: [schema, _self_]\nseed: 5\n")
    monkeypatch.setattr(ConfigStore.instance(), "repo", dict(ConfigStore.instance().repo))
    ConfigStore.instance().store("schema", {"mine": 1})
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert_equal(use_everything(tmp_path), expected)
        assert hydra.compose("config") == {"mine": 1, "seed": 5}


def test_the_host_is_left_as_it_was(tmp_path, monkeypatch):
    def state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]
        generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        settings = torch.get_num_threads(), torch.backends.cuda.matmul.fp32_precision, torch.is_grad_enabled()
        return handlers, generators, settings, dict(os.environ), list(sys.argv), list(logging.root.handlers)

    monkeypatch.setattr(allocator, "_glibc", lambda: pytest.fail("the allocator was touched"))
    before = state()
    use_everything(tmp_path)
    assert state() == before


@pytest.mark.parametrize("wanted", [True, False])
def test_the_tf32_setting_of_a_run_on_a_gpu_ends_with_it(wanted):
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    with contextlib.suppress(ZeroDivisionError), torch_state.tf32(wanted, torch.device("cuda")):
        inside = matmul.fp32_precision
        raise ZeroDivisionError
    assert (inside, matmul.fp32_precision) == ("tf32" if wanted else "ieee", before)


@pytest.mark.slow
def test_two_threads_train_while_the_host_draws_random_numbers(expected, tmp_path, monkeypatch):
    monkeypatch.undo()  # so that both also draw their charts
    torch.manual_seed(1)
    own, pause = torch.Generator().manual_seed(1), threading.Event()
    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(use_everything, tmp_path / name) for name in ("a", "b")]
        while not all(future.done() for future in futures):
            assert torch.rand(1) == torch.rand(1, generator=own)
            pause.wait(0.005)
    for future in futures:
        assert_equal(future.result(), expected)
    assert (tmp_path / "a/first/train.log").read_text().count("Training:") == 1


@pytest.mark.slow
def test_loading_and_predicting_import_nothing_of_the_compiler():
    script = """
import sys, ase, mlip
path, atoms = "tests/fixtures/format-1/tesseral.safetensors", ase.Atoms("Cu2", [(0, 0, 0), (0, 0, 2)])
model = mlip.load(path)
model.predict(atoms), model.hessian(atoms), model.descriptors(atoms), mlip.MLIPCalculator(path).get_forces(atoms)
print([name for name in ("torch._dynamo", "torch._inductor", "mlip.models.compile.tracing") if name in sys.modules])
"""
    result = run([sys.executable, "-c", script], cwd=ROOT)
    assert result.stdout == "[]\n", result.stderr


def test_a_notebook_gets_a_bar_unless_the_logger_is_silenced(tmp_path, monkeypatch):
    def shown(name):
        stream = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})()
        monkeypatch.setattr(sys, "stdout", stream)
        mlip.train(mixed_frames(), *SHORT, f"run_dir={tmp_path / name}")
        return stream.getvalue()

    monkeypatch.setattr(logging.root, "handlers", [])
    text = shown("loud")
    assert any("%|" in line and "meV/Å" in line for line in text.split("\r")) and text.count("Verdict") == 1
    logging.getLogger("mlip").setLevel(logging.WARNING)
    try:
        assert shown("quiet") == ""
    finally:
        logging.getLogger("mlip").setLevel(logging.INFO)
