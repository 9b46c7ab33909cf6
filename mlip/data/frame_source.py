"""Declare all that training knows of its data: sources of frames, and a sampler that orders them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np

if TYPE_CHECKING:
    from mlip.graph.batch import Batch

Indices = Sequence[int] | np.ndarray


class FrameSource(Protocol):
    """A source gives any of its frames as a batch. Their sizes are known without reading them."""

    heads: tuple[str, ...]  # the names that `Batch.head` indexes
    masks_fixed: bool  # whether its batches have `Batch.masked`

    def __len__(self) -> int: ...
    @property
    def sizes(self) -> np.ndarray: ...  # each frame's number of atoms
    @property
    def pairs(self) -> np.ndarray: ...  # each frame's number of neighbour pairs
    @property
    def most_neighbors(self) -> np.ndarray: ...  # how many neighbours each frame's most crowded atom has
    @property
    def labels(self) -> list[str]: ...  # the names of those that any frame has

    def labelled(self, quantity: str) -> np.ndarray:
        """Return for each frame how many atoms hold a value of `quantity`, or 0 or 1 if it is not per atom."""

    def head_names(self) -> list[str]:
        """Return the heads that have frames here."""

    def select(self, indices: Indices) -> "FrameSource":
        """Return the frames at these indices, or under this boolean mask."""

    def batch(self, indices: Indices, extras: Sequence[str] = ()) -> "Batch":
        """Read these frames, which may be none. `extras` names the optional quantities to add, and `head`."""

    def read_ahead(self, indices: Indices) -> None:
        """Announce that `batch(indices)` comes soon, so that it need not wait for the disk."""

    def origin(self, index: int) -> str:
        """Name a frame in a message, as in `train.xyz frame 17`."""


class Sampler(Protocol):
    """A sampler chooses the frames of each step. They depend on the step alone, so a run resumes on any ranks."""

    batch_size: int
    steps_per_epoch: int

    def batch(self, step: int) -> np.ndarray:
        """Return the indices of the frames that all ranks share in step `step`, counted from 0."""


@dataclass(frozen=True)
class WeightedSource:
    """A source counts by its weight, however many frames it has."""

    name: str  # labels its metrics; empty for the run's own frames
    frames: FrameSource
    weight: float = 1.0
