"""Write a model as the native engine reads it, for one head and one state. docs/formats.md gives the layout."""

import logging
import struct
import zlib
from typing import Any

import numpy as np
import torch
from ase.data import atomic_masses, chemical_symbols

from mlip.core.conditions import State
from mlip.models.file.model_file import ModelFile
from mlip.models.spec import ModelSpec
from mlip.models.uncertainty import PREFIX, Uncertainty

log = logging.getLogger(__name__)

MAGIC, VERSION = b"MLIPPOT\n", 1  # as in engine.h and arrays.h


def obstacle(spec: ModelSpec) -> str | None:
    """Return why the native engine cannot give such a model's energy, or None if it can."""
    if spec.arguments.name != "tesseral":
        return f"its architecture is {spec.arguments.name}"
    return next((f"it has the term {term.name}" for term in spec.terms if not term.can_export(spec)), None)


def runs_natively(spec: ModelSpec, energy_only: bool = False) -> bool:
    """Return whether the engine can give all that the model does, and log the reason if it cannot."""
    if reason := obstacle(spec) or (not energy_only and spec.outputs and f"it predicts {' and '.join(spec.outputs)}"):
        log.info("The model runs in torch and not natively, because %s", reason)
    return not reason


def potential_file(file: ModelFile, head: int, state: State, uncertainty: bool = True) -> bytes:
    """Return the content of a potential file. It has the model's uncertainty, if that is wanted and there is one."""
    elements, conditions = list(file.spec.elements), file.spec.conditions
    arrays: dict[str, Any] = file.potential("float64").export(head, state) | {
        "kinds": len(elements),
        "symbols": list(" ".join(chemical_symbols[element] for element in elements).encode()),
        "masses": atomic_masses[elements],
        "conditions": list(conditions.as_comment(head, state).encode()),
    }
    if uncertainty and file.uncertainty:
        arrays |= _of_uncertainty(file.uncertainty, head)
    body = b"".join(_record(name.encode(), values) for name, values in arrays.items())
    return MAGIC + struct.pack("<II", VERSION, zlib.crc32(body)) + body


def _of_uncertainty(fitted: Uncertainty, head: int) -> dict[str, np.ndarray]:
    arrays = {"centers": fitted.centers, "whitening": fitted.whitening, "examples": fitted.examples.swapaxes(1, 2)}
    arrays |= {"scales": fitted.scales[head], "law": np.r_[fitted.center_weight, fitted.floors, fitted.powers]}
    return {PREFIX + name: values for name, values in arrays.items()}


def _record(name: bytes, values: Any) -> bytes:
    numbers = np.asarray(values.numpy() if isinstance(values, torch.Tensor) else values, "<f8")
    return struct.pack("<I", len(name)) + name + struct.pack("<I", numbers.size) + numbers.tobytes()
