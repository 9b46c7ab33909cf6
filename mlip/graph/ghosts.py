"""Exchange values between the ranks that share one frame."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Ghosts:
    """Describes a batch that holds a rank's own atoms, and after them the other ranks' that are their neighbours."""

    owned: np.ndarray  # their indices in LAMMPS
    foreign: np.ndarray  # likewise
    all: int  # in LAMMPS, which has further ghosts, and may have atoms that the model leaves alone
    exchange: Callable[[np.ndarray, bool], None]  # of [all, columns], in place; forward or back. All ranks call it

    def fetch(self, values: Tensor) -> Tensor:
        """Return the ghosts' values from their owners, given this rank's own. Gradients travel back the same way."""
        return _Fetch.apply(values, self)

    def passed(self, values: Tensor, is_forward: bool) -> Tensor:
        sources, targets = (self.owned, self.foreign)[:: 1 if is_forward else -1]
        columns = values.shape[1:].numel()
        given = values.detach().cpu().numpy()
        table = np.zeros((self.all, columns + columns % 2), given.dtype)  # floats travel in pairs
        table[sources, :columns] = given.reshape(len(values), columns)
        self.exchange(table, is_forward)
        found = torch.from_numpy(np.ascontiguousarray(table[targets, :columns])).to(values.device)
        return found.view(len(found), *values.shape[1:])


class _Fetch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, ghosts: Ghosts) -> Tensor:
        ctx.ghosts = ghosts
        return ghosts.passed(values, is_forward=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.ghosts.passed(gradient, is_forward=False), None
