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


@dataclass(frozen=True)
class PlainFrames:
    """Holds whole frames as arrays, for the native engine. They are as in `Batch`, but the list may have more pairs."""

    conditions: Sequence[tuple[int, State]]  # each frame's head and state
    numbers: np.ndarray
    positions: np.ndarray
    frame_of_atom: np.ndarray
    sizes: np.ndarray
    cells: np.ndarray
    volumes: np.ndarray
    edge_index: np.ndarray  # the very same array for as long as the list stays the same
    shifts: np.ndarray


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

    def plain(self) -> PlainFrames | None:
        """Return the frames as arrays, or None if they are only parts of frames."""
        if (batch := self.batch).owned is not None:
            return None
        conditions = [(0, State())] * len(batch.sizes)
        if batch.head is not None:
            states = map(State, batch.values["charge"].tolist(), batch.values["spin"].tolist())
            conditions = list(zip(batch.head.tolist(), states, strict=True))
        tensors = batch.numbers, batch.positions, batch.frame_of_atom, batch.sizes, batch.cell, batch.volume
        return PlainFrames(conditions, *(tensor.numpy() for tensor in (*tensors, batch.edge_index, batch.shifts)))

    def owned_atoms(self, forces: np.ndarray) -> OwnedAtoms:
        """Return the atoms whose energy counts, given the `forces` that an engine computed."""
        batch = self.batch
        heads = np.zeros(len(batch.sizes), int) if batch.head is None else batch.head.numpy()
        return OwnedAtoms(batch.numbers.numpy(), forces, batch.frame_of_atom.numpy(), heads)


class SimulationFrame(System):
    """Stands for one step of a simulation. It builds its `batch` only when an engine asks."""

    def __init__(self, head: int, state: State, volume: float) -> None:
        self.head, self.state, self.volume = head, state, volume
        self.may_be_chunked, self._sent = True, {}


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
