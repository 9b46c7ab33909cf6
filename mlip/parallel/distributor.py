"""Give each matrix one owner rank, so that a preconditioner sees it whole on any layout."""

from collections.abc import Sequence
from itertools import chain

import torch
import torch.distributed as dist
from torch import Tensor

from mlip.parallel.shards import Shard
from mlip.parallel.strategy import Strategy


class Distributor:
    """It sends gradients to their owners, and updates back to every rank that holds a part: two collectives a step."""

    def __init__(self, strategy: Strategy, shards: Sequence[Shard]) -> None:
        self._strategy, self._world = strategy, strategy.world
        self._by_owner: list[list[Shard]] = [[] for _ in range(self._world.size)]
        loads = [0] * self._world.size
        for shard in sorted(shards, key=_cost, reverse=True):
            owner = loads.index(min(loads))
            loads[owner] += _cost(shard)
            self._by_owner[owner].append(shard)
        self.owned = self._by_owner[self._world.rank]
        self._empty = shards[0].value.new_zeros(0)

    def gradients(self) -> list[Tensor]:
        """Return the whole gradients of the `owned` matrices."""
        count = self._strategy.shard_count
        if count == 1:
            return [shard.gradient.view(shard.shape) for shard in self.owned]
        # An owner collects from the ranks of its own copy of the model.
        peers = [rank // count == self._world.rank // count for rank in range(self._world.size)]
        outgoing = [
            [s.gradient for s in shards] if peer else [] for shards, peer in zip(self._by_owner, peers, strict=True)
        ]
        sizes = [[stop - start for start, stop in self._spans(rank)] if peer else [] for rank, peer in enumerate(peers)]
        received = [parts for parts, peer in zip(self._exchange(outgoing, sizes), peers, strict=True) if peer]
        return [torch.cat([parts[i] for parts in received]).view(shard.shape) for i, shard in enumerate(self.owned)]

    def local_updates(self, updates: Sequence[Tensor]) -> dict[Shard, Tensor]:
        """Return this rank's part of every matrix's update, given the whole updates of the `owned` matrices."""
        flat = [update.reshape(-1) for update in updates]
        if self._world.size == 1:
            return dict(zip(self.owned, flat, strict=True))
        outgoing = [
            [update[start:stop] for update, (start, stop) in zip(flat, self._spans(rank), strict=True)]
            for rank in range(self._world.size)
        ]
        received = self._exchange(outgoing, [[s.stop - s.start for s in shards] for shards in self._by_owner])
        return dict(zip(chain(*self._by_owner), chain(*received), strict=True))

    def _spans(self, rank: int) -> list[tuple[int, int]]:
        return [self._strategy.span(shard.name, rank) for shard in self.owned]

    def _exchange(self, outgoing: list[list[Tensor]], sizes: list[list[int]]) -> list[Sequence[Tensor]]:
        """Send `outgoing[r]` to rank r, and receive from it flat tensors of `sizes[r]`."""
        totals = [sum(parts) for parts in sizes]
        received = self._empty.new_empty(sum(totals))
        sent = torch.cat([self._empty, *(part for parts in outgoing for part in parts)])
        dist.all_to_all_single(received, sent, totals, [sum(map(len, parts)) for parts in outgoing])
        return [block.split(parts) if parts else () for block, parts in zip(received.split(totals), sizes, strict=True)]


def _cost(shard: Shard) -> int:
    return shard.shape.numel() * sum(shard.shape)
