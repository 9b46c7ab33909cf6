"""Cut matrices into blocks, and stack the blocks of one shape for the preconditioner."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mlip.config.schema import OptimizerConfig
from mlip.core.errors import UserError
from mlip.optim.preconditioners import PRECONDITIONERS, Preconditioner
from mlip.parallel.shards import Shard, Slice

MAX_BLOCKS = 100_000  # each is handled by itself in every step and checkpoint


class _Block(NamedTuple):
    matrix: int
    name: str
    region: tuple[slice, slice]


class BlockedPreconditioner:
    def __init__(self, config: OptimizerConfig, matrices: Sequence[Shard], like: Tensor) -> None:
        by_shape = defaultdict(list)
        for index, matrix in enumerate(matrices):
            limit = _side(config, matrix)
            for rows in _cuts(matrix.shape[0], limit):
                for columns in _cuts(matrix.shape[1], limit):
                    block = _Block(index, f"{matrix.name}[{rows.start},{columns.start}]", (rows, columns))
                    by_shape[rows.stop - rows.start, columns.stop - columns.start].append(block)
        self.stacks = list(by_shape.values())
        shapes = [(len(blocks), *shape) for shape, blocks in by_shape.items()]
        self.method = PRECONDITIONERS.get(config.name, Preconditioner)(config, shapes, like)

    def updates(self, gradients: Sequence[Tensor], step: int) -> list[Tensor]:
        if not gradients:
            return []
        groups = [[gradients[block.matrix][block.region] for block in blocks] for blocks in self.stacks]
        stacks = [torch.stack(group) if len(group) > 1 else group[0].contiguous()[None] for group in groups]
        updates: dict[int, Tensor] = {}
        for blocks, stack in zip(self.stacks, self.method.update(stacks, step), strict=True):
            for block, update in zip(blocks, stack, strict=True):
                whole = gradients[block.matrix]
                if update.shape == whole.shape:
                    updates[block.matrix] = update
                else:
                    updates.setdefault(block.matrix, torch.empty_like(whole))[block.region] = update
        return [updates[index] for index in range(len(gradients))]

    def state(self) -> dict[str, Slice]:
        return {
            f"{block.name}/{key}": Slice(tensor[index])
            for key, tensors in self.method.state.items()
            for blocks, tensor in zip(self.stacks, tensors, strict=True)
            for index, block in enumerate(blocks)
        }


def check_blocks(config: OptimizerConfig, matrices: Sequence[Shard]) -> None:
    count = sum(math.prod(math.ceil(size / _side(config, matrix)) for size in matrix.shape) for matrix in matrices)
    if count > MAX_BLOCKS:
        raise UserError(
            f"optimizer.block_size={config.block_size} cuts the model's matrices into {count:,} blocks, "
            f"beyond the limit of {MAX_BLOCKS:,}; raise it"
        )


def _side(config: OptimizerConfig, matrix: Shard) -> int:
    """Return the most rows or columns that a block of this matrix may have."""
    # Muon keeps no square statistics, and orthogonal blocks would not make an orthogonal matrix.
    return max(matrix.shape) if config.name == "muon" else config.block_size


def _cuts(size: int, limit: int) -> list[slice]:
    step = math.ceil(size / math.ceil(size / limit))
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]
