"""A frame that is too large for memory, worked through in pieces.

Each piece has some of the atoms as its own, and around them all that their energies depend on.
"""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np
import torch
from scipy import sparse

from mlip.core.registry import ARCHITECTURES
from mlip.graph.batch import Batch
from mlip.models.backbone import ModelSpec
from mlip.models.potential import Prediction
from mlip.system.memory import capacity

MOST_BYTES = 6e9  # that one pass may take on a CPU
BYTES_PER_EDGE, BYTES_PER_CHANNEL = 1500, 55  # in float32: for an edge, and for each of its channels in each layer
HALO_SHARE = 0.6  # of a piece's atoms, that are expected not to be its own


def atoms_in_piece(batch: Batch, spec: ModelSpec, precision: str, device: torch.device) -> int | None:
    """How many a piece may own. None for a batch that fits, or that cannot be cut."""
    # Charges are shifted over the whole frame, and of another package's architecture the range is not known.
    if len(batch.sizes) != 1 or spec.outputs or spec.arguments.name not in ARCHITECTURES.built_in:
        return None
    needed = 2 * len(batch.shifts) * (BYTES_PER_EDGE + BYTES_PER_CHANNEL * spec.width * spec.arguments.layers)
    needed *= 2 if precision == "float64" else 1
    if needed < MOST_BYTES / 20:  # spares a small frame the questions below
        return None
    is_gpu = device.type == "cuda"
    room = torch.cuda.get_device_properties(device).total_memory / 2 if is_gpu else min(MOST_BYTES, capacity() / 3)
    return max(1, int((1 - HALO_SHARE) * len(batch.numbers) * room / needed)) if needed > room else None


def in_pieces(predict: Callable[[Batch], Prediction], batch: Batch, layers: int, most: int) -> Prediction:
    """For a batch of one frame on the CPU. `predict` may add rows of padding to its results."""
    count, edge_index = len(batch.numbers), batch.edge_index.numpy()
    pairs = np.tile(np.arange(edge_index.shape[1], dtype=np.int32), 2)
    pairs_of = sparse.csr_array((np.ones(len(pairs), bool), (edge_index.ravel(), pairs)), (count, edge_index.shape[1]))
    total: Prediction = {}
    for own in _compact_groups(_wrapped(batch), np.arange(count), most):
        atoms = own
        for _ in range(layers):
            chosen = np.unique(pairs_of[atoms].indices)
            atoms = np.union1d(atoms, edge_index[:, chosen])
        index = torch.from_numpy(atoms)
        piece = dataclasses.replace(
            batch,
            **{name: getattr(batch, name)[index] for name in ("numbers", "positions", "frame_of_atom")},
            edge_index=torch.from_numpy(np.searchsorted(atoms, edge_index[:, chosen])),
            shifts=batch.shifts[torch.from_numpy(chosen).long()],
            owned=torch.from_numpy(np.isin(atoms, own)),
        )
        for name, values in predict(piece).items():
            rows = torch.zeros(1, dtype=torch.long) if name in ("energy", "stress") else index
            shape = 1 if name in ("energy", "stress") else count, *values.shape[1:]
            if name not in total:
                total[name] = torch.zeros(shape, dtype=torch.float64)
            total[name].index_add_(0, rows, values[: len(rows)].cpu().double())
    return total


def _wrapped(batch: Batch) -> np.ndarray:
    positions, sides = batch.positions.numpy(), batch.cell[0].numpy()[batch.pbc[0].numpy()]
    return positions - np.floor(positions @ np.linalg.pinv(sides)) @ sides


def _compact_groups(positions: np.ndarray, atoms: np.ndarray, most: int) -> Iterator[np.ndarray]:
    """Halves across the longest side, until they are small enough."""
    if len(atoms) <= most:
        yield np.sort(atoms)
        return
    order = positions[atoms, np.ptp(positions[atoms], axis=0).argmax()].argsort(kind="stable")
    for half in np.array_split(atoms[order], 2):
        yield from _compact_groups(positions, half, most)
