"""A network on one rank's domain. It works on the atoms that the rank owns, and asks their owners for the ghosts'."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mlip.core.errors import UserError
from mlip.nn.neighborhood import Neighborhood


@dataclass(frozen=True)
class Halo:
    """A batch holds the owned atoms, and then those ghosts of other ranks' atoms that are their neighbours."""

    owned: np.ndarray  # their indices in LAMMPS
    ghosts: np.ndarray  # likewise
    all: int  # in LAMMPS, which has further ghosts, and may have atoms that the model leaves alone
    exchange: Callable[[np.ndarray, bool], None]  # of [all, columns], in place; forward or back. All ranks call it

    def fetch(self, values: Tensor) -> Tensor:
        """From [owned, ...] to [ghosts, ...]."""
        return _Fetch.apply(values, self)

    def passed(self, values: Tensor, is_forward: bool) -> Tensor:
        sources, targets = (self.owned, self.ghosts)[:: 1 if is_forward else -1]
        columns = values.shape[1:].numel()
        given = values.detach().cpu().numpy()
        table = np.zeros((self.all, columns + columns % 2), given.dtype)  # floats travel in pairs
        table[sources, :columns] = given.reshape(len(values), columns)
        self.exchange(table, is_forward)
        found = torch.from_numpy(np.ascontiguousarray(table[targets, :columns])).to(values.device)
        return found.view(len(found), *values.shape[1:])


class _Fetch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, halo: Halo) -> Tensor:
        ctx.halo = halo
        return halo.passed(values, is_forward=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.halo.passed(gradient, is_forward=False), None


@dataclass(frozen=True)
class _OwnedRows(Neighborhood):
    """Nothing here may depend on whether there are ghosts, since every rank must take part in each exchange."""

    halo: Halo
    whole: Neighborhood  # with the ghosts' rows

    def of_neighbors(self, values: Tensor) -> Tensor:
        return super().of_neighbors(torch.cat([values, self.halo.fetch(values)]))

    def read_along(self, harmonics: Tensor, features: Tensor, of_directions: Callable[[Tensor], Tensor]) -> Tensor:
        (outward,) = (self.neighbors >= self.atoms).nonzero(as_tuple=True)
        theirs = self.halo.fetch(features).index_select(0, self.neighbors[outward] - self.atoms)
        # The ghosts' own edges, and not these turned around, so that each atom's virial is the same on any ranks.
        inward = self.whole.edge_vectors.flatten(0, 1).index_select(0, self.whole.reverse[outward])
        from_ghosts = (of_directions(inward / inward.norm(dim=1, keepdim=True))[:, None] @ theirs)[:, 0]
        inside = Neighborhood.flip(self, harmonics @ features)
        return inside.flatten(0, 1).index_copy(0, outward, from_ghosts).view(inside.shape)

    def flip(self, values: Tensor) -> Tensor:
        raise UserError(_NEEDS_ONE_RANK)

    def graph(self) -> Any:
        raise UserError(_NEEDS_ONE_RANK)


_NEEDS_ONE_RANK = "this architecture reads its neighbours other than by `of_neighbors`, so it runs on one rank only"


class OnDomain(nn.Module):
    """Takes the place of a backbone. Its outputs are zero for the ghosts."""

    halo: Halo  # of the batch that comes next

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, species: Tensor, whole: Neighborhood, *conditions: Tensor) -> dict[str, Tensor]:
        owned = len(self.halo.owned)
        places = torch.arange(owned * whole.edge_vectors.shape[1], device=species.device)
        neighbors = whole.neighbors[: len(places)]
        reverse = whole.reverse[: len(places)].where(neighbors < owned, places)  # a ghost has no row here
        tables = whole.slots, whole.pairs, None, owned
        rows = _OwnedRows(whole.edge_vectors[:owned], neighbors, reverse, *tables, self.halo, whole)
        outputs = self.backbone(species[:owned], rows, *(one[:owned] for one in conditions))
        missing = len(species) - owned
        return {name: F.pad(values, (0, 0) * (values.ndim - 1) + (0, missing)) for name, values in outputs.items()}
