"""Keep an exponential moving average of the weights, sharded as they are."""

from collections.abc import Sequence

import torch

from mlip.parallel.shards import Shard, Slice


class MovingAverage:
    def __init__(self, shards: Sequence[Shard], decay: float) -> None:
        self.decay = decay
        self.values = {shard: shard.value.clone() for shard in shards}

    def update(self, step: int) -> None:
        # The memory is short at first, or a short run's average would be mostly its random start.
        decay = min(self.decay, step / (step + 10))
        torch._foreach_lerp_(list(self.values.values()), [shard.value for shard in self.values], 1 - decay)

    def state(self) -> dict[str, Slice]:
        return {shard.name: Slice(value, shard.start) for shard, value in self.values.items()}
