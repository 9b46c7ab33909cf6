"""The flow of an optimizer step: matrices go through the distributor and a preconditioner, the rest through AdamW."""

from collections import defaultdict

import torch
from torch.optim.adamw import adamw

from mlip.config.schema import OptimizerConfig
from mlip.optim.blocking import BlockedPreconditioner, check_blocks
from mlip.optim.preconditioners import EPSILON
from mlip.optim.roles import decay_rate, is_preconditioned, learning_rate
from mlip.parallel.distributor import Distributor
from mlip.parallel.shards import Shard, Slice
from mlip.parallel.strategy import Strategy


class Optimizer:
    def __init__(self, config: OptimizerConfig, strategy: Strategy, width_ratio: float = 1.0) -> None:
        self.config = config
        self.rates = {shard: learning_rate(shard.role, config, width_ratio) for shard in strategy.trainable}
        self.decays = {shard: decay_rate(shard.role, config) for shard in strategy.trainable}
        matrices = []
        self.adam_groups: dict[float, list[Shard]] = defaultdict(list)
        for shard in strategy.trainable:
            if is_preconditioned(shard.role, config):
                matrices.append(shard)
            elif shard.stop > shard.start:
                self.adam_groups[self.rates[shard]].append(shard)
        check_blocks(config, matrices)  # of all ranks, so that all refuse together
        adam_shards = [shard for shards in self.adam_groups.values() for shard in shards]
        self.momenta = {shard: torch.zeros_like(shard.value) for shard in adam_shards}
        self.variances = {shard: torch.zeros_like(shard.value) for shard in adam_shards}
        self.distributor = Distributor(strategy, matrices) if matrices else None
        owned = self.distributor.owned if self.distributor else []
        self.preconditioner = BlockedPreconditioner(config, owned, like=strategy.trainable[0].value)

    @torch.no_grad()
    def step(self, step: int, factor: float = 1.0) -> None:
        """Take step number `step` (from 1), with every rate multiplied by the schedule's `factor`."""
        for shard, decay in self.decays.items():
            if decay:
                shard.value.mul_(1 - factor * decay)
        for rate, shards in self.adam_groups.items():
            self._adam(shards, rate * factor, step)
        if self.distributor:
            updates = self.preconditioner.updates(self.distributor.gradients(), step)
            for shard, update in self.distributor.local_updates(updates).items():
                shard.value.sub_(update, alpha=self.rates[shard] * factor)

    def _adam(self, shards: list[Shard], rate: float, step: int) -> None:
        values = [shard.value for shard in shards]
        steps_before = torch.full((len(shards),), step - 1.0, dtype=torch.float32, device=values[0].device)
        adamw(
            values,
            [shard.gradient for shard in shards],
            [self.momenta[shard] for shard in shards],
            [self.variances[shard] for shard in shards],
            [],
            list(steps_before),
            fused=True,
            amsgrad=False,
            beta1=self.config.beta1,
            beta2=self.config.beta2,
            lr=rate,
            weight_decay=0.0,
            eps=EPSILON,
            maximize=False,
        )

    def state(self) -> dict[str, Slice]:
        """By parameter name, so that it loads on any layout."""
        state = self.preconditioner.state()
        for key, tensors in (("momentum", self.momenta), ("variance", self.variances)):
            state |= {f"{shard.name}/{key}": Slice(tensor, shard.start) for shard, tensor in tensors.items()}
        return state
