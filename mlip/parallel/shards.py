"""Describe where a parameter lives in one way, whatever the strategy.

Under DDP, FSDP v1 and FSDP v2 alike, a rank's part of a parameter is one span of the flattened tensor.
Optimizers, the EMA, clipping and checkpoints work on those spans and never meet a wrapper or a DTensor.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mlip.core.errors import TrainingError
from mlip.nn.layers import Role


@dataclass(frozen=True, eq=False)
class Shard:
    name: str
    role: Role
    shape: torch.Size  # of the whole parameter
    start: int
    stop: int
    parameter: nn.Parameter

    @property
    def value(self) -> Tensor:
        """Return this rank's elements, flat. Writing to them changes the parameter."""
        return local_part(self.parameter.data).view(-1)

    @property
    def gradient(self) -> Tensor:
        if self.parameter.grad is None:
            if self.stop > self.start:
                raise TrainingError(f"{self.name} got no gradient; a model must use all its parameters")
            return self.value.new_zeros(0)
        return local_part(self.parameter.grad).view(-1)


def local_part(tensor: Tensor) -> Tensor:
    return getattr(tensor, "_local_tensor", tensor)  # DTensor.to_local() without its autograd overhead


@dataclass(frozen=True, eq=False)
class Slice:
    """Holds the elements from `start` of a flattened tensor. State is saved in these, and loaded into `values`."""

    values: Tensor
    start: int = 0
