"""Choose the device that a process computes on, and explain why a GPU that torch counts cannot be used."""

import functools
import logging
import re
import socket
from pathlib import Path

import torch

from mlip.core.errors import UserError, first_line
from mlip.system.launcher import Launch
from mlip.system.memory import is_out_of_memory

log = logging.getLogger(__name__)

DRIVER_FILE = Path("/proc/driver/nvidia/version")
LEAST_DRIVERS = {11: 450, 12: 525, 13: 580}  # by CUDA's major version, from NVIDIA's "Minor Version Compatibility"


def choose_device(wanted: str, launch: Launch | None = None, setting: str = "trainer.device=") -> torch.device:
    """Return the device to compute on. With no `launch`, an unnumbered GPU is the calling program's current one.

    Messages put `setting` before the name of a device that they suggest.
    """
    gpus = 0 if wanted == "cpu" else torch.cuda.device_count()
    allowed = ["auto", "cpu", *(["cuda"] if gpus else []), *(f"cuda:{index}" for index in range(gpus))]
    if wanted not in allowed:
        raise UserError(f"the device {wanted} was asked for; torch sees {gpus} GPU(s); allowed: {', '.join(allowed)}")
    if gpus == 0:
        # A sweep checks its jobs with warnings turned off, which must not use up the one warning.
        if wanted == "auto" and log.isEnabledFor(logging.WARNING) and (kind := other_accelerator()):
            _warn_once(kind, setting)
        return torch.device("cpu")
    device = _gpu_of(wanted, launch, gpus, setting)
    if torch.backends.cuda.is_built():
        _check_usable(device, setting)
    return device


def too_many_ranks(ranks: int, gpus: int, setting: str = "trainer.device=") -> UserError:
    return UserError(f"{ranks} ranks would share {gpus} GPU(s); start one rank per GPU, or set {setting}cpu")


def other_accelerator() -> str | None:
    """Return the kind of an accelerator other than CUDA that torch could use here, such as `mps` or `xpu`."""
    found = torch.accelerator.current_accelerator()
    return found.type if found and found.type != "cuda" and torch.accelerator.is_available() else None


def driver_version() -> str | None:
    """Return NVIDIA's driver version, such as `580.65.06`, from the kernel: CUDA does not start on too old a one."""
    try:
        found = re.search(r"\s(\d{3,}\.\d+(\.\d+)?)\s", DRIVER_FILE.read_text())
    except OSError:
        return None
    return found[1] if found else None


def _gpu_of(wanted: str, launch: Launch | None, gpus: int, setting: str) -> torch.device:
    if launch is None or wanted.startswith("cuda:"):
        return torch.device(wanted.replace("auto", "cuda"))
    if gpus == 1 and (launch.launcher != "torchrun" or launch.local_size == 1):
        # --gpus-per-task=1 shows each task its own GPU as number 0. `join` checks that they differ.
        return torch.device("cuda", 0)
    if (ranks := max(launch.local_size, launch.local_rank + 1)) > gpus:
        raise too_many_ranks(ranks, gpus, setting)
    return torch.device("cuda", launch.local_rank)


@functools.cache
def _warn_once(kind: str, setting: str) -> None:
    cause = f"torch sees an accelerator of the kind {kind}, but mlip uses only CUDA GPUs, so it computes on the CPU"
    log.warning("%s; to silence this, ask for the device cpu (%scpu)", cause, setting)


def _check_usable(device: torch.device, setting: str) -> None:
    """Refuse a GPU that cannot run a kernel. torch counts GPUs without starting CUDA, so only a trial can tell."""
    try:
        torch.ones(1, device=device).add(1).item()
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        raise UserError(
            f"the GPU {device} on {socket.gethostname()} cannot be used: {_cause_and_hint(device, error)}. "
            f"To do without it, ask for the device cpu ({setting}cpu)"
        ) from error


def _cause_and_hint(device: torch.device, error: Exception) -> str:
    said, cuda, driver = first_line(error), torch.version.cuda, driver_version()
    build = f"torch {torch.__version__}" + (f", built for CUDA {cuda}," if cuda else "")
    least = LEAST_DRIVERS.get(int(cuda.split(".")[0]), 0) if cuda else 0
    # The error speaks first: a data centre's old driver may be fit for a newer CUDA, by a compatibility package.
    if "no kernel image" in said:
        major, minor = torch.cuda.get_device_capability(device)
        return (
            f"it is a {torch.cuda.get_device_name(device)} (sm_{major}{minor}), and {build} has code only for "
            f"{' '.join(torch.cuda.get_arch_list())}; install a build of torch that has code for it "
            "(a V100 or an older GPU needs one for CUDA 12.6)"
        )
    if is_out_of_memory(error) or "busy or unavailable" in said:
        return f"another process has it or its memory ({said}); see nvidia-smi, and start one rank per GPU"
    if re.search("driver.*(too old|insufficient)", said) or (driver and int(driver.split(".")[0]) < least):
        return (
            f"{build} needs {f'driver {least} or newer' if least else 'a newer driver'}, and this machine has "
            f"{driver or 'an older one'}; install a build of torch for the CUDA version that nvidia-smi shows or an "
            "older one, or have the driver updated"
        )
    return f"{build} fails on it ({said}); check that nvidia-smi works there, and that the job was given this GPU"
