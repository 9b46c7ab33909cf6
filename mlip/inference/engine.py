"""An engine computes the outputs of a system. ASE, LAMMPS, `Model` and scoring know a model in no other way."""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

import numpy as np
import torch

from mlip.core.conditions import Conditions, State
from mlip.core.errors import UserError
from mlip.core.outputs import USUAL, Results
from mlip.core.text import symbols
from mlip.graph.batch import Batch
from mlip.inference.system import System
from mlip.models.file.model_file import ModelFile, Offsets
from mlip.models.spec import Reach

# The hint for a model that is already trained, and runs out of memory.
SMALLER_MODEL = "use a model with a smaller model.width or model.cutoff, or find more memory"


@dataclass(frozen=True)
class Capabilities:
    """Says what an engine can be given, and what it can be asked for."""

    elements: tuple[int, ...]  # atomic numbers, in rising order
    reach: Reach
    outputs: frozenset[str] = USUAL | {"virials"}  # as mlip.core.outputs declares them
    conditions: Conditions = field(default_factory=Conditions)
    extras: tuple[str, ...] = ()  # what its batches must hold beyond the usual; see `Frames.batch`
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    files: tuple[ModelFile, ...] = ()  # the models that it runs, which record how they were trained
    offsets: Offsets | None = None

    def check_elements(self, numbers: Iterable[int], place: str) -> None:
        if unknown := set(numbers).difference(self.elements):
            known = symbols(self.elements)
            raise UserError(f"{place} has {symbols(sorted(unknown))}, which the model does not know; it knows {known}")

    def conditioned(self, batch: Batch, head: int, states: Sequence[State]) -> Batch:
        """Return a batch on the CPU with this head and each frame's state, if the engine needs them."""
        return batch.under(head, np.reshape(states, (-1, 2))) if self.extras else batch


@runtime_checkable
class Engine(Protocol):
    capabilities: Capabilities

    def compute(self, system: System, outputs: Set[str]) -> Results:
        """Return these outputs, and perhaps others that cost nothing more, as arrays with no padding."""
