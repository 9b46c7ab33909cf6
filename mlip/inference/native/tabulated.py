"""This engine runs a simulation's frames in the native kernel."""

from collections.abc import Set
from typing import Any

import numpy as np

from mlip.core.conditions import State
from mlip.core.outputs import Results
from mlip.core.quantities import in_voigt_order
from mlip.inference.engine import Engine
from mlip.inference.native.kernel import load_kernel, run_kernel
from mlip.inference.native.tables import Tables
from mlip.inference.system import SimulationFrame, System
from mlip.models.file.model_file import ModelFile
from mlip.models.spec import ModelSpec

MOST_ELEMENTS = 12  # each pair of them has a table
MOST_WIDTH = 128
WORTH_A_TABLE = 100  # atoms, where a model has so many elements that each structure may need a table of its own
_TO_VOIGT = in_voigt_order(np.eye(9))


def can_tabulate(spec: ModelSpec) -> bool:
    is_near = spec.reach.depth == 1 and spec.reach.cutoff == spec.cutoff
    return is_near and spec.width <= MOST_WIDTH and all(term.can_export(spec) for term in spec.terms)


def has_tables_for_all(spec: ModelSpec) -> bool:
    """Return whether every simulation of such a model runs from tables. This builds the kernel."""
    return len(spec.elements) <= MOST_ELEMENTS and load_kernel(spec) is not None


class TabulatedEngine:
    """Takes a `SimulationFrame` if tables pay and the kernel can be built, and hands all else to another engine."""

    def __init__(self, otherwise: Engine, file: ModelFile) -> None:
        self._otherwise, self._file, self.capabilities = otherwise, file, otherwise.capabilities
        self._tables: dict[tuple[tuple[int, ...], int, State], tuple[Any, Tables]] = {}  # the latest, with their kernel

    def __reduce__(self) -> tuple[Any, ...]:
        return TabulatedEngine, (self._otherwise, self._file)  # a loaded kernel belongs to its process

    def compute(self, system: System, outputs: Set[str]) -> Results:
        if not (
            isinstance(system, SimulationFrame) and "hessian" not in outputs and (found := self._tables_for(system))
        ):
            return self._otherwise.compute(system, outputs)
        (kernel, tables), rows = found, system.rows(13 if "virials" in outputs else 4)
        atoms, kinds, table = len(rows.neighbors), tables.kind_of_number.take(rows.numbers), rows.results
        descriptors = np.zeros((atoms, tables.width), np.float32) if "descriptors" in outputs else None
        virial = run_kernel(kernel, tables, rows, kinds, descriptors)
        table[:atoms, 0] += tables.atom_energies.take(kinds[:atoms]) + tables.frame_energy / system.size
        stress = virial[None] @ _TO_VOIGT / (system.volume or np.inf)
        results = {"energies": table[:, 0], "forces": table[:, 1:4], "stress": stress}
        if "energy" in outputs:
            results["energy"] = table[:, 0].sum(keepdims=True)
        if "virials" in outputs:
            results["virials"] = table[:, 4:].reshape(-1, 3, 3)
        return results if descriptors is None else results | {"descriptors": descriptors[:, : self._file.spec.width]}

    def _tables_for(self, frame: SimulationFrame) -> tuple[Any, Tables] | None:
        known = self.capabilities.elements
        elements, least = (known, 2) if len(known) <= MOST_ELEMENTS else (frame.elements, WORTH_A_TABLE)
        if frame.size < least or len(elements) > MOST_ELEMENTS:
            return None
        key = elements, frame.head, frame.state
        if key not in self._tables and (kernel := load_kernel(self._file.spec)):
            tables = Tables(self._file.potential("float64"), *key)
            self._tables = dict(list(self._tables.items())[-3:]) | {key: (kernel, tables)}
        return self._tables.get(key)
