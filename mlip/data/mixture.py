"""Join the frames of several caches into one selection, as a fine-tune does with the frames that it replays."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

from mlip.data.frame_source import Indices
from mlip.data.frames import Frames

if TYPE_CHECKING:
    from mlip.graph.batch import Batch


def mixed(parts: Sequence[Frames]) -> Frames:
    """Return the frames of all `parts`, one part after another."""
    return Mixture(parts) if len(parts) > 1 else parts[0]


class Mixture(Frames):
    """A mixture's `rows` count through its `parts`, one after another. All parts must number their heads alike."""

    def __init__(self, parts: Sequence[Frames], rows: np.ndarray | None = None) -> None:
        self.parts, self.starts = parts, np.cumsum([0, *map(len, parts)])
        self.rows = np.arange(self.starts[-1]) if rows is None else rows
        self.masks_fixed, self.heads = any(part.masks_fixed for part in parts), parts[0].heads

    def select(self, indices: Indices) -> "Mixture":
        return Mixture(self.parts, self.rows[np.asarray(indices, None if len(indices) else np.int64)])

    def batch(self, indices: Indices, extras: Sequence[str] = ()) -> "Batch":
        from mlip.graph.batch import concatenated  # torch takes seconds to import

        batches = [part.batch(run, extras) for part, run in self._runs(indices)] or [self.parts[0].batch([], extras)]
        return concatenated(batches, self.masks_fixed)

    def read_ahead(self, indices: Indices) -> None:
        for part, run in self._runs(indices):
            part.read_ahead(run)

    def origin(self, index: int) -> str:
        ((part, (place,)),) = self._runs([index])
        return part.origin(place) + ("" if part is self.parts[0] else " of those mixed in")

    def column(self, name: str) -> np.ndarray:
        return self._in_order(np.concatenate([part.column(name) for part in self._by_part()]))

    def labelled(self, quantity: str) -> np.ndarray:
        return self._in_order(np.concatenate([part.labelled(quantity) for part in self._by_part()]))

    def composition(self) -> sparse.csr_array:
        return self._in_order(sparse.vstack([part.composition() for part in self._by_part()], format="csr"))

    def _owners(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, rows, side="right") - 1

    def _by_part(self) -> list[Frames]:
        owners = self._owners(self.rows)
        return [part.select(self.rows[owners == n] - self.starts[n]) for n, part in enumerate(self.parts)]

    def _in_order(self, by_part: Any) -> Any:
        """Reorder values from the order of `_by_part` to that of the rows."""
        return by_part[np.argsort(np.argsort(self._owners(self.rows), kind="stable"))]

    def _runs(self, indices: Indices) -> Iterator[tuple[Frames, list[int]]]:
        """Yield each stretch of frames that lie in one part, as that part and their indices in it."""
        rows = self.rows[np.asarray(indices, np.int64)]
        for owner, run in itertools.groupby(zip(self._owners(rows), rows, strict=True), key=lambda pair: pair[0]):
            yield self.parts[owner], [row - self.starts[owner] for _, row in run]
