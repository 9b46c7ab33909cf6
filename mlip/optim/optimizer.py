"""Take an optimizer step: matrices go through the distributor and a preconditioner, the rest through AdamW."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from mlip.config.schema import OptimizerConfig
from mlip.optim.blocking import BlockedPreconditioner, check_blocks
from mlip.optim.preconditioners import EPSILON
from mlip.optim.roles import decay_rate, is_preconditioned, learning_rate
from mlip.parallel.distributor import Distributor
from mlip.parallel.shards import Shard, Slice
from mlip.parallel.strategy import Strategy

log = logging.getLogger(__name__)

Updates = dict[Shard, Tensor]  # at unit learning rate, laid out as the shard is


class Optimizer:
    def __init__(self, config: OptimizerConfig, strategy: Strategy, width_ratio: float = 1.0) -> None:
        self.config = config
        self.rates = {shard: learning_rate(shard.role, config, width_ratio) for shard in strategy.trainable}
        self.decays = {shard: decay_rate(shard.role, config) for shard in strategy.trainable}
        matrices = [shard for shard in strategy.trainable if is_preconditioned(shard.role, config)]
        others = [shard for shard in strategy.trainable if not is_preconditioned(shard.role, config)]
        self.adam_groups = _grouped(others, self.rates)
        check_blocks(config, matrices)  # every rank checks all matrices, so that all refuse together
        adam_shards = [shard for shards in self.adam_groups.values() for shard in shards]
        self.momenta = {shard: torch.zeros_like(shard.value) for shard in adam_shards}
        self.variances = {shard: torch.zeros_like(shard.value) for shard in adam_shards}
        self.distributor = Distributor(strategy, matrices) if matrices else None
        owned = self.distributor.owned if self.distributor else []
        self.preconditioner = BlockedPreconditioner(config, owned, like=strategy.trainable[0].value)

    @torch.no_grad()
    def precondition(self, step: int) -> Updates:
        """Return the matrices' updates for `step` (from 1). This changes the preconditioner's state, and no weight."""
        if not self.distributor:
            return {}
        return self.distributor.local_updates(self.preconditioner.updates(self.distributor.gradients(), step))

    @property
    def failures(self) -> Tensor:
        """Return how many decompositions failed since the last `report`, as a tensor `[1]` on the device."""
        return self.preconditioner.method.failures

    def report(self, failures: float) -> None:
        if failures:
            log.warning("%d decompositions failed; keeping the previous preconditioner for those blocks", failures)
            self.failures.zero_()

    @torch.no_grad()
    def step(self, step: int, factor: float = 1.0, updates: Updates | None = None) -> None:
        """Update the weights, with every rate times `factor`. Pass `updates` if `precondition` has run already."""
        updates = self.precondition(step) if updates is None else updates
        for decay, shards in _grouped(self.decays, self.decays).items():
            if decay:
                torch._foreach_mul_([shard.value for shard in shards], 1 - factor * decay)
        for rate, shards in self.adam_groups.items():
            self._adam(shards, rate * factor, step)
        for rate, shards in _grouped(updates, self.rates).items():
            torch._foreach_add_([s.value for s in shards], [updates[s] for s in shards], alpha=-rate * factor)

    def _adam(self, shards: list[Shard], rate: float, step: int) -> None:
        values = [shard.value for shard in shards]
        steps_before = torch.full((len(shards),), step - 1.0, dtype=torch.float32, device=values[0].device)
        gradients = [shard.gradient for shard in shards]
        momenta, variances = ([state[shard] for shard in shards] for state in (self.momenta, self.variances))
        tensors = values, gradients, momenta, variances, list[Tensor](), list(steps_before)
        # If the variance faded faster than the momentum, a rare element's rows would run away between its frames.
        betas: dict[str, Any] = {"beta1": self.config.beta1, "beta2": max(self.config.beta1, self.config.beta2)}
        adamw(*tensors, **betas, lr=rate, eps=EPSILON, weight_decay=0.0, fused=True, amsgrad=False, maximize=False)

    def state(self) -> dict[str, Slice]:
        """Return the state by parameter name, so that it loads on any layout."""
        state = self.preconditioner.state()
        for key, tensors in (("momentum", self.momenta), ("variance", self.variances)):
            state |= {f"{shard.name}/{key}": Slice(tensor, shard.start) for shard, tensor in tensors.items()}
        return state


def _grouped(shards: Iterable[Shard], values: Mapping[Shard, float]) -> dict[float, list[Shard]]:
    """Group the shards that this rank holds a part of by their value, so that a GPU updates a group in one kernel."""
    groups = defaultdict(list)
    for shard in shards:
        if shard.stop > shard.start:
            groups[values[shard]].append(shard)
    return dict(groups)
