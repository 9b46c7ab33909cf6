"""What is said of a GPU that cannot be used, and of other accelerators. All the hardware here is pretended."""

import logging

import pytest
import torch

from mlip.core.errors import UserError
from mlip.parallel.world import join
from mlip.system import devices
from mlip.system.devices import choose_device
from mlip.system.launcher import Launch

DRIVER = "NVRM version: NVIDIA UNIX x86_64 Kernel Module  {}  Tue Jan  7 18:09:11 UTC 2025\nGCC version:  12.3.0\n"
TOO_OLD = "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU driver"
NO_CODE = "CUDA error: no kernel image is available for execution on the device\nFor debugging consider"


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Gives this process a V100 and a build for CUDA 13, with a driver, and what the first kernel raises."""

    def pretend(driver, error=None):
        def ones(*_, device):
            if error:
                raise RuntimeError(error)
            return torch.zeros(1)

        monkeypatch.setattr(devices, "DRIVER_FILE", tmp_path / "version")
        if driver:
            devices.DRIVER_FILE.write_text(DRIVER.format(driver))
        monkeypatch.setattr(torch, "ones", ones)

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla V100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 0))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80"])
    return pretend


@pytest.mark.parametrize(
    ("driver", "error", "expected"),
    [
        ("550.144.03", TOO_OLD, "CUDA 13.0, needs driver 580 or newer, and this machine has 550.144.03; install"),
        (None, TOO_OLD, "needs driver 580 or newer, and this machine has an older one"),
        ("580.65.06", NO_CODE, r"Tesla V100 \(sm_70\), .* only for sm_75 sm_80; install a build"),
        ("580.65.06", "CUDA error: CUDA-capable device(s) is/are busy or unavailable", "another process has it"),
        ("580.65.06", "CUDA unknown error", r"\(CUDA unknown error\); check that nvidia-smi works"),
    ],
)
def test_a_gpu_that_is_counted_and_cannot_be_used_is_explained(driver, error, expected, machine):
    machine(driver, error)
    for launch in (Launch(), None):
        with pytest.raises(UserError, match=f"{expected}.*trainer.device=cpu"):
            choose_device("auto", launch)
    assert choose_device("cpu").type == "cpu"


def test_a_gpu_that_works_is_not_refused_for_its_drivers_number(machine):
    machine("535.104.05")
    assert choose_device("auto", Launch()) == torch.device("cuda:0")


@pytest.mark.parametrize("kind", ["mps", "xpu"])
def test_another_accelerator_gives_the_cpu_and_one_warning(kind, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device(kind))
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    devices._warn_once.cache_clear()
    with caplog.at_level(logging.ERROR, devices.log.name):  # as while a sweep checks its jobs
        choose_device("auto")
    assert choose_device("cpu").type == "cpu" and not caplog.messages
    assert choose_device("auto").type == choose_device("auto", Launch()).type == "cpu"
    (message,) = caplog.messages
    assert kind in message and "computes on the CPU" in message


def test_one_rank_joins_on_a_device_of_any_type(monkeypatch):
    monkeypatch.setattr("mlip.parallel.world.choose_device", lambda *_: torch.device("meta"))
    with join(Launch()) as world:
        assert world.device.type == "meta"
