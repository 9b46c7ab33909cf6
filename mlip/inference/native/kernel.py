"""Build the native kernel, and call it through kernel.h."""

import ctypes
import functools
import logging
import platform
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mlip.graph.rows import NeighborRows
from mlip.inference.native.compiler import CannotBuild, built, compiler
from mlip.inference.native.tables import INTERVALS, Tables, padded_width
from mlip.models.spec import ModelSpec
from mlip.nn.spherical import Sphere

log = logging.getLogger(__name__)

ATOMS_FOR_A_THREAD, MOST_THREADS = 500, 16  # each thread has a copy of the results


def run_kernel(
    kernel: Any, tables: Tables, rows: NeighborRows, kinds: np.ndarray, descriptors: np.ndarray | None
) -> np.ndarray:
    """Fill `rows.results` and any `descriptors`, and return the sum of the virials [9]."""
    atoms, results = len(rows.neighbors), rows.results
    threads = max(1, min(torch.get_num_threads(), atoms // ATOMS_FOR_A_THREAD, MOST_THREADS))
    parts, virials = [results, *(np.zeros_like(results) for _ in range(threads - 1))], np.zeros((threads, 16))

    def run(thread: int) -> None:
        places = rows.positions, kinds, rows.targets, len(kinds), rows.neighbors, rows.neighbors.shape[1]
        share = atoms * thread // threads, atoms * (thread + 1) // threads
        arguments = *places, *share, parts[thread], results.shape[1], virials[thread], descriptors
        kernel(*tables.arguments, *(one.ctypes.data if isinstance(one, np.ndarray) else one for one in arguments))

    if threads == 1:
        run(0)
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(run, range(threads)))
        for part in parts[1:]:
            results += part
    return virials.sum(0)[:9]


def load_kernel(spec: ModelSpec) -> Any:
    """Return the kernel for a model of these sizes, or None where it cannot be built."""
    return _kernel(padded_width(spec.width), spec.arguments.max_l)


@functools.cache
def _kernel(width: int, max_l: int) -> Any:
    sizes = {"WIDTH": width, "MAX_L": max_l, "POINTS": len(Sphere(max_l).to_grid), "INTERVALS": INTERVALS}
    flags = ["-O3", "-fno-math-errno", "-fopenmp-simd", *(f"-D{name}={size}" for name, size in sizes.items())]
    # For this very processor, so the nodes of a cluster share a build only if they have the same instructions.
    description = Path("/proc/cpuinfo")
    instructions = re.search(r"^flags.*", description.read_text(), re.MULTILINE) if description.exists() else None
    flags += ["-march=native"] if instructions else []
    try:
        identity = (
            platform.machine(),
            instructions and instructions[0],
            Path(__file__).with_name("kernel.h").read_bytes(),
        )
        library = built(Path(__file__).with_name("kernel.cpp"), [*compiler("c++"), *flags], identity)
    except CannotBuild as reason:
        log.warning("the model runs several times slower than it could, because %s", reason)
        return None
    library.mlip_compute.argtypes, library.mlip_compute.restype = [ctypes.c_void_p] * 16, None  # each is 64 bits wide
    return library.mlip_compute
