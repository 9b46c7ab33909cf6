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
from mlip.graph.padding import padded
from mlip.graph.rows import NeighborRows
from mlip.models.file.model_file import ModelFile, Offsets
from mlip.models.spec import Reach

# The hint for a model that is already trained, and runs out of memory.
SMALLER_MODEL = "use a model with a smaller model.width or model.cutoff, or find more memory"


@dataclass(frozen=True)
class OwnedAtoms:
    """Describes the atoms whose energy counts. They take the first rows of the results."""

    numbers: np.ndarray  # [atoms]
    forces: np.ndarray  # [atoms, 3], with the parts that fell on their ghosts
    frame_of_atom: np.ndarray  # [atoms]
    heads: np.ndarray  # [frames]


class System:
    """Holds frames as a batch on the CPU. If it `may_be_chunked`, the last digits depend on the machine's memory."""

    def __init__(self, batch: Batch, may_be_chunked: bool = True) -> None:
        self.batch, self.may_be_chunked = batch, may_be_chunked
        self._sent: dict[tuple[torch.device, int | None], Batch] = {}

    def on_device(self, device: torch.device, padding: int | None = None) -> Batch:
        """Return the batch there, with atoms of the element `padding` added if a compiled graph is to take it."""
        if (device, padding) not in self._sent:  # the members of a committee all ask for the same
            self._sent[device, padding] = (padded(self.batch, padding) if padding else self.batch).to(device)
        return self._sent[device, padding]

    def owned_atoms(self, forces: np.ndarray) -> OwnedAtoms:
        """Return the atoms whose energy counts, given the `forces` that an engine computed."""
        batch = self.batch
        heads = np.zeros(len(batch.sizes), int) if batch.head is None else batch.head.numpy()
        return OwnedAtoms(batch.numbers.numpy(), forces, batch.frame_of_atom.numpy(), heads)


class SimulationFrame(System):
    """Stands for one step of a simulation. It builds its `batch` or its `rows` only when an engine asks.

    The rows of the results follow the atoms of whichever of the two the engine took.
    """

    def __init__(self, elements: tuple[int, ...], size: int, head: int, state: State, volume: float) -> None:
        """Describe a frame of `size` atoms on all ranks, with sorted `elements` and a `volume` for the stress."""
        self.elements, self.size, self.head, self.state, self.volume = elements, size, head, state, volume
        self.may_be_chunked, self._sent = True, {}

    def rows(self, columns: int) -> NeighborRows:
        """Return the frame as native code reads it, with so many columns of results."""
        raise NotImplementedError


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
