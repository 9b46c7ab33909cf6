"""Check the ranks' hosts and devices, the driver, and the network between them."""

import os
import socket
import time

import torch

from mlip.core.text import Table, counted
from mlip.parallel.world import World
from mlip.system.devices import driver_version, other_accelerator
from mlip.system.launcher import Launch
from mlip.workflows.doctor.report import CheckResult

SHOWN_RANKS = 16
SUM_BYTES_ON_CPU, SUM_BYTES_ON_GPU = 8 << 20, 64 << 20
SLOW_NETWORK = 1.5e9  # bytes a second. A guess: above 10 Gbit/s Ethernet, and far below a GPU cluster's own network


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
        return CheckResult(
            "ok", f"torch, built for {build}, runs on {f'driver {driver}' if driver else 'the GPU'}", facts
        )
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
