"""The time of a training step in each precision, uncompiled and compiled. On a GPU, also its true kernels and waits.

python -m benchmarks.gpu.timings [--datadir DIR] [key=value ...]      prints a line of JSON for each
"""

import json
import os
import sys
import time
import warnings
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.trainers import make_trainer, read_config
from mlip.parallel.world import join
from mlip.system.launcher import detect_launch
from mlip.training.trainer import Trainer

VARIANTS = "", "trainer.tf32=true", "trainer.precision=bf16", "parallel=fsdp1", "parallel=fsdp2", "trainer.compile=true"
WARMUP, TIMED, COUNTED = range(10), range(10, 25), range(25, 30)


def measure(arguments: list[str]) -> dict[str, Any]:
    config = read_config(["trainer.compile=false", *arguments])
    with join(detect_launch(os.environ), config.trainer.device, needs_group=config.parallel.is_fsdp) as world:
        start = time.perf_counter()
        trainer = make_trainer(config, world)
        for done in WARMUP:
            trainer.step(done, 0.1)
        ready = time.perf_counter()
        for done in TIMED:
            trainer.step(done, 0.1)  # each ends with a wait for the device
        seconds = time.perf_counter() - ready
        atoms = sum(int(trainer.frames.sizes[trainer.plan.batch(done)].sum()) for done in TIMED)
        figures = {
            "device": world.device.type,
            "compiled": trainer.passes.is_compiled,
            "start_seconds": round(ready - start, 1),
            "step_ms": round(1000 * seconds / len(TIMED), 2),
            "atoms_per_second": round(atoms / seconds),
        }
        return figures | (on_gpu(trainer) if world.device.type == "cuda" else {})


def on_gpu(trainer: Trainer) -> dict[str, Any]:
    with warnings.catch_warnings(record=True) as caught, profile(activities=[ProfilerActivity.CUDA]) as profiled:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        for done in COUNTED:
            trainer.step(done, 0.1)
        torch.cuda.set_sync_debug_mode("default")
    events = [event for event in profiled.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return {
        "kernels": sum(not event.name.startswith("Memcpy") for event in events) / len(COUNTED),
        "busy_ms": round(sum(event.time_range.elapsed_us() for event in events) / 1000 / len(COUNTED), 2),
        "waits": sum("called a synchronizing" in str(warning.message) for warning in caught) / len(COUNTED),
        "graphs": trainer.passes.graphs.count if trainer.passes.graphs else 0,
        "peak_mb": round(torch.cuda.max_memory_allocated() / 1e6),
    }


if __name__ == "__main__":
    for variant in VARIANTS:
        print(json.dumps({"variant": variant or "default"} | measure([*sys.argv[1:], *variant.split()])), flush=True)
