"""Building kernel.cpp, and calling it."""

import ctypes
import functools
import logging
import platform
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mlip.core.conditions import State
from mlip.inference.native.compiler import CannotBuild, built, compiler
from mlip.inference.native.tables import INTERVALS, Tables, padded_width
from mlip.models.file.model_file import ModelFile
from mlip.nn.spherical import Sphere

log = logging.getLogger(__name__)

ATOMS_FOR_A_THREAD, MOST_THREADS = 500, 16  # each thread has a copy of the results


@dataclass(frozen=True)
class Rows:
    """Some atoms, and after them further atoms or images that are only their neighbours. All are contiguous."""

    positions: np.ndarray  # [all, 3], float64
    kinds: np.ndarray  # [all], int32: each one's place among the elements of the tables
    targets: np.ndarray  # [all], int32: the row of the results that takes its force. An atom's is its own
    neighbors: np.ndarray  # [atoms, slots], int32; a row ends with `all`, where it is not full


class Tabulated:
    """For the structures of these `elements`, in rising order, that have more than one atom."""

    def __init__(self, file: ModelFile, kernel: Any, elements: tuple[int, ...], head: int, state: State) -> None:
        self.elements, self._kernel, self._spec = elements, kernel, file.spec
        self._tables = Tables(file.potential("float64"), elements, (head, *state))

    def empty_descriptors(self, atoms: int) -> np.ndarray:
        """[atoms, width], laid out for the kernel to fill."""
        return np.empty((atoms, padded_width(self._spec)), np.float32)[:, : self._spec.width]

    def __call__(
        self, rows: Rows, atoms_in_frame: int, results: np.ndarray, descriptors: np.ndarray | None = None
    ) -> np.ndarray:
        """Adds energy, force and perhaps virial to `results` [targets, 4 or 13]. Returns the virials' sum [9]."""
        atoms, tables = len(rows.neighbors), self._tables
        threads = max(1, min(torch.get_num_threads(), atoms // ATOMS_FOR_A_THREAD, MOST_THREADS))
        parts, virials = [results, *(np.zeros_like(results) for _ in range(threads - 1))], np.zeros((threads, 16))

        def run(thread: int) -> None:
            model = tables.weights, tables.elements, tables.cubics, len(self.elements)
            places = rows.positions, rows.kinds, rows.targets, len(rows.kinds), rows.neighbors, rows.neighbors.shape[1]
            share = atoms * thread // threads, atoms * (thread + 1) // threads
            arguments = *model, *places, *share, parts[thread], results.shape[1], virials[thread], descriptors
            self._kernel(*(one.ctypes.data if isinstance(one, np.ndarray) else one for one in arguments))

        if threads == 1:
            run(0)
        else:
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(run, range(threads)))
            for part in parts[1:]:
                results += part
        results[:atoms, 0] += tables.reference_energies[rows.kinds[:atoms]] + tables.state_energy / atoms_in_frame
        return virials.sum(0)[:9]


def load_kernel(file: ModelFile) -> Any:
    """None where it cannot be built."""
    return _kernel(padded_width(file.spec), file.spec.arguments.max_l)


@functools.cache
def _kernel(width: int, max_l: int) -> Any:
    sizes = {"WIDTH": width, "MAX_L": max_l, "POINTS": len(Sphere(max_l).to_grid), "INTERVALS": INTERVALS}
    flags = ["-O3", "-fno-math-errno", "-fopenmp-simd", *(f"-D{name}={size}" for name, size in sizes.items())]
    # For this very processor, so the nodes of a cluster share a build only if they have the same instructions.
    description = Path("/proc/cpuinfo")
    instructions = re.search(r"^flags.*", description.read_text(), re.MULTILINE) if description.exists() else None
    flags += ["-march=native"] if instructions else []
    try:
        identity = platform.machine(), instructions and instructions[0]
        library = built(Path(__file__).with_name("kernel.cpp"), [*compiler("c++"), *flags], identity)
    except CannotBuild as reason:
        log.warning("the model runs several times slower than it could, because %s", reason)
        return None
    library.compute.argtypes, library.compute.restype = [ctypes.c_void_p] * 16, None  # each is 64 bits wide
    return library.compute
