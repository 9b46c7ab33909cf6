"""A system is what an engine computes: some frames, in whichever form the engine asks for."""

import functools
from dataclasses import dataclass

import numpy as np
import torch

from mlip.core.conditions import State
from mlip.graph.batch import Batch
from mlip.graph.padding import padded
from mlip.graph.rows import NeighborRows


@dataclass(frozen=True)
class OwnedAtoms:
    """Describes the atoms whose energy counts. They take the first rows of the results."""

    numbers: np.ndarray  # [atoms]
    forces: np.ndarray  # [atoms, 3], with the parts that fell on their ghosts
    frame_of_atom: np.ndarray  # [atoms]
    heads: np.ndarray  # [frames]


class System:
    """Holds frames as a batch on the CPU."""

    may_be_chunked = True  # the size of a chunk, and so the last digits, depend on the machine's memory

    def __init__(self, batch: Batch, may_be_chunked: bool = True) -> None:
        self.batch, self.may_be_chunked = batch, may_be_chunked

    def on_device(self, device: torch.device, padding: int | None = None) -> Batch:
        """Return the batch there, with atoms of the element `padding` added if a compiled graph is to take it."""
        if (device, padding) not in self._sent:  # the members of a committee all ask for the same
            self._sent[device, padding] = (padded(self.batch, padding) if padding else self.batch).to(device)
        return self._sent[device, padding]

    @functools.cached_property
    def _sent(self) -> dict[tuple[torch.device, int | None], Batch]:
        return {}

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

    def rows(self, columns: int) -> NeighborRows:
        """Return the frame as native code reads it, with so many columns of results."""
        raise NotImplementedError
