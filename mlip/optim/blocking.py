"""Cut matrices into blocks, and stack the blocks of one shape for one preconditioner."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mlip.config.schema import OptimizerConfig
from mlip.errors import UserError
from mlip.optim.preconditioners import PRECONDITIONERS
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
        self.stacks = [
            (blocks, PRECONDITIONERS[config.name](config, like.new_empty(len(blocks), *shape)))
            for shape, blocks in by_shape.items()
        ]

    def updates(self, gradients: Sequence[Tensor], step: int) -> list[Tensor]:
        updates = [torch.empty_like(gradient) for gradient in gradients]
        for blocks, preconditioner in self.stacks:
            stack = torch.stack([gradients[block.matrix][block.region] for block in blocks])
            for block, update in zip(blocks, preconditioner.update(stack, step), strict=True):
                updates[block.matrix][block.region] = update
        return updates

    def state(self) -> dict[str, Slice]:
        return {
            f"{block.name}/{key}": Slice(tensor[index])
            for blocks, preconditioner in self.stacks
            for key, tensor in preconditioner.state.items()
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
    """The most rows or columns of a block."""
    # Muon keeps no square statistics, and orthogonal blocks would not make an orthogonal matrix.
    return max(matrix.shape) if config.name == "muon" else config.block_size


def _cuts(size: int, limit: int) -> list[slice]:
    step = math.ceil(size / math.ceil(size / limit))
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]
