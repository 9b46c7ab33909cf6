"""Check the ranks' hosts and devices, the driver, the network between them, and the compiler."""

import os
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import torch

from mlip.core.errors import first_line
from mlip.core.text import Table, counted
from mlip.parallel.world import World
from mlip.system.devices import driver_version, other_accelerator
from mlip.system.launcher import Launch
from mlip.system.signals import OutOfTime, time_limit
from mlip.workflows.doctor.report import CheckResult

SHOWN_RANKS = 16
SUM_BYTES_ON_CPU, SUM_BYTES_ON_GPU = 8 << 20, 64 << 20
SLOW_NETWORK = 1.5e9  # bytes a second. A guess: above 10 Gbit/s Ethernet, and far below a GPU cluster's own network
COMPILER_SECONDS = 20
_OTHERWISE = "Until then training runs uncompiled, and more slowly"


def list_devices(world: World, launch: Launch) -> CheckResult:
    places = world.gather({"rank": world.rank, "host": socket.gethostname(), **_describe(world.device)})
    nodes = len({place["host"] for place in places})
    title = f"{counted(world.size, 'rank')} on {counted(nodes, 'node')} ({launch.launcher})"
    rows = [[f"rank {place['rank']}", *(str(place[key]) for key in ("host", "device", "kind"))] for place in places]
    rest = f"\n  and {len(rows) - SHOWN_RANKS} more, which --json lists" if rows[SHOWN_RANKS:] else ""
    table = Table(title, [], rows[:SHOWN_RANKS], text_columns=4)
    return CheckResult("ok", f"{table}{rest}", {"launcher": launch.launcher, "ranks": places})


def check_driver(device: torch.device, wanted: str) -> CheckResult:
    """Check this rank's driver. A GPU that was chosen has already run a kernel."""
    driver, cuda, hip = driver_version(), torch.version.cuda, torch.version.hip
    build = f"CUDA {cuda}" if cuda else f"ROCm {hip}" if hip else "neither CUDA nor ROCm"
    facts = {"driver": driver, "cuda": cuda, "rocm": hip, "architectures": torch.cuda.get_arch_list()}
    if device.type == "cuda":
        place = f"driver {driver}" if driver else "the GPU"
        return CheckResult("ok", f"torch, built for {build}, runs on {place}", facts)
    if wanted == "cpu":
        return CheckResult("skipped", "trainer.device=cpu", facts)
    if kind := other_accelerator():
        hint = "set trainer.device=cpu to say that you mean it"
        return CheckResult("warning", f"mlip cannot use this machine's {kind}, and trains on the CPU; {hint}", facts)
    if driver:
        hint = "ask the scheduler for one, and check CUDA_VISIBLE_DEVICES" if cuda else "install a CUDA build of torch"
        cause = f"this machine has NVIDIA's driver {driver}, but torch, built for {build}, sees no GPU"
        return CheckResult("warning", f"{cause}; {hint}", facts)
    return CheckResult("ok", f"there is no GPU, so training runs on the CPU (torch is built for {build})", facts)


def check_collective(world: World, nodes: int) -> CheckResult:
    """Check and time a sum over the ranks, such as a step takes of its gradients."""
    if world.size == 1:
        return CheckResult("skipped", "there is only one rank")
    is_cuda = world.device.type == "cuda"
    backend, size = ("NCCL", SUM_BYTES_ON_GPU) if is_cuda else ("gloo", SUM_BYTES_ON_CPU)
    values = torch.full((size // 4,), world.rank % 7 + 1.0, dtype=torch.float32, device=world.device)
    expected = sum(rank % 7 + 1 for rank in range(world.size))
    if not all(world.gather(bool((world.sum(values) == expected).all()))):
        hint = "run again with NCCL_DEBUG=INFO, and give the output to the machine's staff"
        return CheckResult("failed", f"a sum over the ranks by {backend} came out wrong; {hint}")
    latency, seconds = _seconds_to_sum(values[:1], world), _seconds_to_sum(values, world)
    bandwidth = size / seconds * 2 * (world.size - 1) / world.size  # what each rank sends and receives
    facts = {"backend": backend, "bytes": size, "bus_bytes_per_second": bandwidth, "latency_seconds": latency}
    message = f"{backend} sums {size >> 20} MiB at {bandwidth / 1e9:.2f} GB/s, and one number in {latency * 1e3:.2f} ms"
    if is_cuda and nodes > 1 and bandwidth < SLOW_NETWORK:
        hint = "see with NCCL_DEBUG=INFO whether it fell back to sockets, and load the site's NCCL plugin"
        return CheckResult("warning", f"{message}, which is slow for a cluster; {hint}", facts)
    return CheckResult("ok", message, facts)


def check_compiler(device: torch.device, wanted: str) -> CheckResult:
    """Try the compiler on a few lines, as the model would take minutes. A job can do without, so it never fails."""
    if wanted == "false":
        return CheckResult("skipped", "trainer.compile=false")
    try:
        with time_limit(COMPILER_SECONDS):
            return _try_triton(device) if device.type == "cuda" else _try_cpp()
    except OutOfTime:
        hint = "if the node is not just busy, put TMPDIR and TORCHINDUCTOR_CACHE_DIR on a local disk"
        return CheckResult("warning", f"a few lines took more than {COMPILER_SECONDS} s to compile; {hint}")


def _try_triton(device: torch.device) -> CheckResult:
    values = torch.linspace(0, 1, 64, device=device)
    try:
        found = torch.compile(lambda x: x.sin() * 2, fullgraph=True)(values)
        torch.testing.assert_close(found, values.sin() * 2)
    except Exception as error:  # compilation fails in many ways
        cause = first_line(error)
        hint = "it needs the triton package that torch came with, a C compiler (CC) and Python's headers"
        return CheckResult("warning", f"torch.compile failed on a small function ({cause}); {hint}. {_OTHERWISE}")
    return CheckResult("ok", "torch.compile built a small function for the GPU")


def _try_cpp() -> CheckResult:
    """Ask of the compiler what Inductor does. Inductor itself spends over ten seconds on the smallest function."""
    is_mac = sys.platform == "darwin"
    compiler = os.environ.get("CXX", "clang++" if is_mac else "g++")
    flags = ["-std=c++20", f"-I{sysconfig.get_path('include')}"]
    flags += ["-c"] if is_mac else ["-fopenmp", "-shared", "-fPIC"]
    hint = f"load or install g++ 10 or newer and Python's headers, or name another compiler in CXX. {_OTHERWISE}"
    with tempfile.TemporaryDirectory(prefix="mlip-") as scratch:
        Path(scratch, "probe.cpp").write_text("#include <Python.h>\nint probe() { return 0; }\n")
        command = [compiler, *flags, f"{scratch}/probe.cpp", "-o", f"{scratch}/probe"]
        try:
            result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        except OSError as error:
            return CheckResult("warning", f"the C++ compiler {compiler} cannot be run ({error.strerror}); {hint}")
    if result.returncode:
        cause = next((line for line in result.stderr.splitlines() if "error" in line), f"status {result.returncode}")
        return CheckResult("warning", f"{compiler} failed on a small file ({cause.rpartition('error: ')[2]}); {hint}")
    return CheckResult("ok", f"{compiler} builds C++20 with {'' if is_mac else 'OpenMP and '}Python's headers")


def _describe(device: torch.device) -> dict[str, str]:
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        kind = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
    else:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        kind = f"{counted(torch.get_num_threads(), 'thread')} on {counted(cores, 'core')}"
    return {"device": str(device), "kind": kind}


def _seconds_to_sum(values: torch.Tensor, world: World) -> float:
    """Return the best of a few times, on the slowest rank."""
    times = []
    for _ in range(4):
        start = time.perf_counter()
        world.sum(values.zero_())[0].item()  # the number is read in order to wait for the device
        times.append(time.perf_counter() - start)
    return max(world.gather(min(times)))
