"""Work through a frame that is too large for memory in chunks.

Each chunk owns some of the atoms, and has around them all that their energies depend on.
"""

import dataclasses
from collections.abc import Iterator, Set

import numpy as np
import torch
from scipy import sparse

from mlip.core.outputs import DERIVATIVES, Results, output_of
from mlip.graph.batch import Batch
from mlip.inference.engine import Engine, System
from mlip.models.spec import ModelSpec
from mlip.system.memory import capacity

MOST_BYTES = 6e9  # that one pass may take on a CPU
BYTES_PER_EDGE, BYTES_PER_CHANNEL = 1500, 55  # in float32: for an edge, and for each of its channels in each layer
HALO_SHARE = 0.6  # of a chunk's atoms, that are expected not to be its own


def bytes_per_edge(spec: ModelSpec, precision: str) -> int:
    """Estimate the memory that a pass in torch takes."""
    in_float32 = BYTES_PER_EDGE + BYTES_PER_CHANNEL * spec.width * spec.arguments.layers
    return 2 * in_float32 if precision == "float64" else in_float32


class ChunkedEngine:
    """Hands another engine a large frame in chunks, and any other system whole. It must heed `Batch.owned`."""

    def __init__(self, engine: Engine, bytes_per_edge: int) -> None:
        self._engine, self._bytes_per_edge, self.capabilities = engine, bytes_per_edge, engine.capabilities

    def compute(self, system: System, outputs: Set[str]) -> Results:
        batch = system.batch
        if not (system.may_be_chunked and "hessian" not in outputs and (most := self._atoms_in_chunk(batch))):
            return self._engine.compute(system, outputs)
        total: Results = {}
        for atoms, is_owned, chunk in _chunks(batch, self.capabilities.reach.depth, most):
            for name, values in self._engine.compute(System(chunk), outputs).items():
                per_atom = output_of(name).per_atom
                if name not in total:
                    total[name] = np.zeros((len(batch.numbers) if per_atom else 1, *values.shape[1:]))
                # A chunk's energy pulls on all its atoms, but it has their other outputs right only for its own.
                rows = is_owned if per_atom and name not in DERIVATIVES else slice(None)
                total[name][atoms[rows] if per_atom else rows] += values[rows]
        return total

    def _atoms_in_chunk(self, batch: Batch) -> int | None:
        """Return how many atoms a chunk may own, or None for a batch that fits or is not one whole frame."""
        needed, device = 2 * len(batch.shifts) * self._bytes_per_edge, self.capabilities.device
        if needed < MOST_BYTES / 20 or len(batch.sizes) != 1 or batch.owned is not None:  # spares asking the machine
            return None
        is_gpu = device.type == "cuda"
        room = torch.cuda.get_device_properties(device).total_memory / 2 if is_gpu else min(MOST_BYTES, capacity() / 3)
        return max(1, int((1 - HALO_SHARE) * len(batch.numbers) * room / needed)) if needed > room else None


def _chunks(batch: Batch, depth: int, most: int) -> Iterator[tuple[np.ndarray, np.ndarray, Batch]]:
    """Yield each chunk's atoms as indices in the frame, which of them it owns, and its batch."""
    count, edge_index = len(batch.numbers), batch.edge_index.numpy()
    pairs = np.tile(np.arange(edge_index.shape[1], dtype=np.int32), 2)
    pairs_of = sparse.csr_array((np.ones(len(pairs), bool), (edge_index.ravel(), pairs)), (count, edge_index.shape[1]))
    for own in _compact_groups(_wrapped(batch), np.arange(count), most):
        atoms = own
        for _ in range(depth):
            chosen = np.unique(pairs_of[atoms].indices)
            atoms = np.union1d(atoms, edge_index[:, chosen])
        index, is_owned = torch.from_numpy(atoms), np.isin(atoms, own)
        chunk = dataclasses.replace(
            batch,
            **{name: getattr(batch, name)[index] for name in ("numbers", "positions", "frame_of_atom")},
            edge_index=torch.from_numpy(np.searchsorted(atoms, edge_index[:, chosen])),
            shifts=batch.shifts[torch.from_numpy(chosen).long()],
            owned=torch.from_numpy(is_owned),
        )
        yield atoms, is_owned, chunk


def _wrapped(batch: Batch) -> np.ndarray:
    positions, sides = batch.positions.numpy(), batch.cell[0].numpy()[batch.pbc[0].numpy()]
    return positions - np.floor(positions @ np.linalg.pinv(sides)) @ sides


def _compact_groups(positions: np.ndarray, atoms: np.ndarray, most: int) -> Iterator[np.ndarray]:
    """Halve the atoms across their longest side until no group has more than `most`."""
    if len(atoms) <= most:
        yield np.sort(atoms)
        return
    order = positions[atoms, np.ptp(positions[atoms], axis=0).argmax()].argsort(kind="stable")
    for half in np.array_split(atoms[order], 2):
        yield from _compact_groups(positions, half, most)
