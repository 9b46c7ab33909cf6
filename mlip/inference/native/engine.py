"""This engine runs a model in C++, through the functions of python.cpp."""

import ctypes
import functools
import logging
import threading
import weakref
from collections.abc import Set
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mlip.core.conditions import State
from mlip.core.errors import UserError
from mlip.core.outputs import FLUX_VIRIALS, TO_VOIGT, USUAL, Results
from mlip.core.periodic_table import LAST_ELEMENT
from mlip.inference.engine import Engine, PlainFrames, System
from mlip.inference.native.compiler import CannotBuild, built_with_engine, compiler
from mlip.inference.native.potential_file import potential_file
from mlip.models.file.model_file import ModelFile

log = logging.getLogger(__name__)

OUTPUTS = USUAL | {"virials", "descriptors", FLUX_VIRIALS}
MOST_CONDITIONS = 8  # pairs of a head and a state, each of which has weights and tables of its own
_VIRIAL, _FLUX, _END = 4, 13, 22  # as in engine.h


@functools.cache
def library() -> Any:
    """Return the engine's library, or None where it cannot be built."""
    try:
        loaded = built_with_engine(Path(__file__).with_name("python.cpp"), compiler("c++"))
    except CannotBuild as reason:
        log.warning("the model runs in torch, several times slower than it could, because %s", reason)
        return None
    for name, arguments in {"open": 3, "close": 1, "list": 5, "compute": 11}.items():
        function = getattr(loaded, f"mlip_{name}")
        function.argtypes = [ctypes.c_void_p] * arguments  # each is 64 bits wide
        function.restype = None if name == "close" else ctypes.c_char_p
    return loaded


class OpenPotential:
    """Stands for the C++ engine of one potential file."""

    def __init__(self, content: bytes) -> None:
        self._library = library()
        self._handle, self._edge_index = ctypes.c_void_p(), np.zeros(0)
        self._call("open", ctypes.byref(self._handle), content, len(content))
        weakref.finalize(self, self._library.mlip_close, self._handle)

    def add(
        self, frames: PlainFrames, kinds: np.ndarray, table: np.ndarray, virials: np.ndarray, descriptors: Any
    ) -> None:
        """Add the `Results` of engine.h for the atoms whose kind is not -1. `descriptors` may be None."""
        if frames.edge_index is not self._edge_index:  # as it is for many steps of a simulation
            self._edge_index = np.zeros(0)
            pairs = (np.ascontiguousarray(one, np.int64) for one in (frames.edge_index, frames.shifts))
            self._call("list", self._handle, len(kinds), len(frames.shifts), *pairs)
            self._edge_index = frames.edge_index
        places = [np.ascontiguousarray(one, np.int64) for one in (frames.frame_of_atom, frames.sizes)]
        places += [np.ascontiguousarray(one, np.float64) for one in (frames.positions, frames.cells)]
        results = table, table.shape[1], virials, descriptors
        self._call("compute", self._handle, kinds, *places, *results, torch.get_num_threads())

    def _call(self, name: str, *arguments: Any) -> None:
        plain = (one.ctypes.data if isinstance(one, np.ndarray) else one for one in arguments)
        if failure := getattr(self._library, f"mlip_{name}")(*plain):
            message = failure.decode(errors="replace")
            raise UserError(f"the model {message}") if message.startswith("is ") else MemoryError(message)


class NativeEngine:
    """Takes whole frames in few heads and states, and hands all else to another engine, as it does a Hessian."""

    def __init__(self, otherwise: Engine, file: ModelFile) -> None:
        self._otherwise, self._file = otherwise, file
        self.capabilities = replace(otherwise.capabilities, outputs=otherwise.capabilities.outputs | OUTPUTS)
        self._kind_of_number = np.zeros(LAST_ELEMENT + 1, np.int32)
        self._kind_of_number[list(file.spec.elements)] = range(len(file.spec.elements))
        self._opened = functools.lru_cache(MOST_CONDITIONS)(functools.partial(_open, file))
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return NativeEngine, (self._otherwise, self._file)

    def compute(self, system: System, outputs: Set[str]) -> Results:
        frames = system.plain() if outputs <= OUTPUTS else None
        if frames is None or len(distinct := dict.fromkeys(frames.conditions)) > MOST_CONDITIONS:
            return self._otherwise.compute(system, outputs)
        kinds, count = self._kind_of_number.take(frames.numbers), len(frames.sizes)
        columns = _END if FLUX_VIRIALS in outputs else _FLUX if "virials" in outputs else _VIRIAL
        table, virials = np.zeros((len(kinds), columns)), np.zeros((count, 9))
        descriptors = np.empty((len(kinds), self._file.spec.width), np.float32) if "descriptors" in outputs else None
        for condition in distinct:
            is_chosen = np.array([one == condition for one in frames.conditions])
            chosen = kinds if len(distinct) == 1 else np.where(is_chosen[frames.frame_of_atom], kinds, -1)
            with self._lock:
                self._opened(*condition).add(frames, chosen, table, virials, descriptors)
        found = {
            "energy": np.bincount(frames.frame_of_atom, table[:, 0], count),
            "energies": table[:, 0],
            "forces": table[:, 1:_VIRIAL],
            "stress": virials @ TO_VOIGT / np.where(frames.volumes > 0, frames.volumes, np.inf)[:, None],
        }
        for name, first in ("virials", _VIRIAL), (FLUX_VIRIALS, _FLUX):
            if name in outputs:
                found[name] = table[:, first : first + 9].reshape(-1, 3, 3)
        return found if descriptors is None else found | {"descriptors": descriptors}


def _open(file: ModelFile, head: int, state: State) -> OpenPotential:
    return OpenPotential(potential_file(file, head, state, uncertainty=False))
