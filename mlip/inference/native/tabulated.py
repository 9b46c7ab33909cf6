"""This engine runs a simulation's frames in the native kernel."""

import ctypes
import functools
import logging
import platform
import re
from collections.abc import Set
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mlip.core.conditions import State
from mlip.core.outputs import TO_VOIGT, Results
from mlip.graph.rows import NeighborRows
from mlip.inference.engine import Engine, SimulationFrame, System
from mlip.inference.native.compiler import CannotBuild, built, compiler
from mlip.inference.native.tables import INTERVALS, Tables, padded_width
from mlip.models.file.model_file import ModelFile
from mlip.models.spec import ModelSpec
from mlip.nn.spherical import Sphere

log = logging.getLogger(__name__)

MOST_ELEMENTS = 12  # each pair of them has a table
MOST_WIDTH = 128
WORTH_A_TABLE = 100  # atoms, where a model has so many elements that each structure may need a table of its own
ATOMS_FOR_A_THREAD, MOST_THREADS = 500, 16  # each thread has a copy of the results


def can_tabulate(spec: ModelSpec) -> bool:
    is_near = spec.reach.depth == 1 and spec.reach.cutoff == spec.cutoff
    return is_near and spec.width <= MOST_WIDTH and all(term.can_export(spec) for term in spec.terms)


def has_tables_for_all(spec: ModelSpec) -> bool:
    """Return whether every simulation of such a model runs from tables. This builds the kernel."""
    return len(spec.elements) <= MOST_ELEMENTS and _has_kernel(spec)


def _has_kernel(spec: ModelSpec) -> bool:
    return _kernel(padded_width(spec.width), spec.arguments.max_l) is not None


class TabulatedEngine:
    """Takes a `SimulationFrame` if tables pay and the kernel can be built, and hands all else to another engine."""

    def __init__(self, otherwise: Engine, file: ModelFile) -> None:
        self._otherwise, self._file, self.capabilities = otherwise, file, otherwise.capabilities
        self._tables: dict[tuple[tuple[int, ...], int, State], Tables] = {}  # the latest few

    def __reduce__(self) -> tuple[Any, ...]:
        return TabulatedEngine, (self._otherwise, self._file)  # the tables hold addresses

    def compute(self, system: System, outputs: Set[str]) -> Results:
        if not isinstance(system, SimulationFrame) or "hessian" in outputs or not (tables := self._tables_for(system)):
            return self._otherwise.compute(system, outputs)
        rows = system.rows(13 if "virials" in outputs else 4)
        atoms, kinds, table = len(rows.neighbors), tables.kind_of_number.take(rows.numbers), rows.results
        descriptors = np.zeros((atoms, tables.width), np.float32) if "descriptors" in outputs else None
        virial = _run(tables, rows, kinds, descriptors)
        table[:atoms, 0] += tables.atom_energies.take(kinds[:atoms]) + tables.frame_energy / system.size
        stress = virial[None] @ TO_VOIGT / (system.volume or np.inf)
        results = {"energies": table[:, 0], "forces": table[:, 1:4], "stress": stress}
        if "energy" in outputs:
            results["energy"] = table[:, 0].sum(keepdims=True)
        if "virials" in outputs:
            results["virials"] = table[:, 4:].reshape(-1, 3, 3)
        return results if descriptors is None else results | {"descriptors": descriptors[:, : self._file.spec.width]}

    def _tables_for(self, frame: SimulationFrame) -> Tables | None:
        known = self.capabilities.elements
        elements, least = (known, 2) if len(known) <= MOST_ELEMENTS else (frame.elements, WORTH_A_TABLE)
        if frame.size < least or len(elements) > MOST_ELEMENTS:
            return None
        key = elements, frame.head, frame.state
        if key not in self._tables and _has_kernel(self._file.spec):
            self._tables = dict(list(self._tables.items())[-3:]) | {key: Tables(self._file.potential("float64"), *key)}
        return self._tables.get(key)


def _run(tables: Tables, rows: NeighborRows, kinds: np.ndarray, descriptors: np.ndarray | None) -> np.ndarray:
    """Fill `rows.results` and any `descriptors` by calling kernel.h, and return the sum of the virials [9]."""
    kernel, atoms, results = _kernel(tables.width, tables.max_l), len(rows.neighbors), rows.results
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


@functools.cache
def _kernel(width: int, max_l: int) -> Any:
    """Return the kernel for a model of these sizes, or None where it cannot be built."""
    sizes = {"WIDTH": width, "MAX_L": max_l, "POINTS": len(Sphere(max_l).to_grid), "INTERVALS": INTERVALS}
    sizes["REGISTER"] = {"AVX512": 16, "AVX2": 8}.get(torch.backends.cpu.get_cpu_capability(), 4)  # in floats
    flags = ["-O3", "-fno-math-errno", "-fopenmp-simd", *(f"-D{name}={size}" for name, size in sizes.items())]
    # For this very processor, so the nodes of a cluster share a build only if they have the same instructions.
    description = Path("/proc/cpuinfo")
    instructions = re.search(r"^flags.*", description.read_text(), re.MULTILINE) if description.exists() else None
    flags += ["-march=native"] if instructions else []
    try:
        header = Path(__file__).with_name("kernel.h").read_bytes()
        identity = platform.machine(), instructions and instructions[0], header
        library = built(Path(__file__).with_name("kernel.cpp"), [*compiler("c++"), *flags], identity)
    except CannotBuild as reason:
        log.warning("the model runs several times slower than it could, because %s", reason)
        return None
    library.mlip_compute.argtypes, library.mlip_compute.restype = [ctypes.c_void_p] * 16, None  # each is 64 bits wide
    return library.mlip_compute
