"""Run a network on the atoms that one rank owns, and fetch the features of their neighbours from other ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mlip.core.errors import UserError
from mlip.graph.batch import Ghosts
from mlip.nn.neighborhood import Neighborhood


class _Fetch(torch.autograd.Function):
    """Gets the ghosts' values from their owners, given this rank's own. Gradients travel back the same way."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, ghosts: Ghosts) -> Tensor:
        ctx.ghosts = ghosts
        return _exchanged(values, ghosts, is_forward=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _exchanged(gradient, ctx.ghosts, is_forward=False), None


def _exchanged(values: Tensor, ghosts: Ghosts, is_forward: bool) -> Tensor:
    sources, targets = (ghosts.owned, ghosts.foreign)[:: 1 if is_forward else -1]
    columns, given = values.shape[1:].numel(), values.detach().cpu().numpy()
    table = np.zeros((ghosts.all, columns + columns % 2), given.dtype)  # floats travel in pairs
    table[sources, :columns] = given.reshape(len(values), columns)
    ghosts.exchange(table, is_forward)
    found = torch.from_numpy(np.ascontiguousarray(table[targets, :columns])).to(values.device)
    return found.view(len(found), *values.shape[1:])


@dataclass(frozen=True)
class _OwnedRows(Neighborhood):
    """Has rows for the owned atoms only. It fetches even with no ghosts, since all ranks must join each exchange."""

    ghosts: Ghosts
    whole: Neighborhood  # with the ghosts' rows

    def of_neighbors(self, values: Tensor) -> Tensor:
        return super().of_neighbors(torch.cat([values, _Fetch.apply(values, self.ghosts)]))

    def read_along(self, harmonics: Tensor, features: Tensor, of_directions: Callable[[Tensor], Tensor]) -> Tensor:
        (outward,) = (self.neighbors >= self.atoms).nonzero(as_tuple=True)
        theirs = _Fetch.apply(features, self.ghosts).index_select(0, self.neighbors[outward] - self.atoms)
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


def on_owned_atoms(
    backbone: nn.Module, ghosts: Ghosts, species: Tensor, whole: Neighborhood, *conditions: Tensor
) -> dict[str, Tensor]:
    """Return the backbone's outputs, which are zero for the ghosts."""
    owned = len(ghosts.owned)
    places = torch.arange(owned * whole.edge_vectors.shape[1], device=species.device)
    neighbors = whole.neighbors[: len(places)]
    reverse = whole.reverse[: len(places)].where(neighbors < owned, places)  # a ghost has no row here
    tables = whole.slots, whole.pairs, None, owned
    rows = _OwnedRows(whole.edge_vectors[:owned], neighbors, reverse, *tables, ghosts, whole)
    outputs = backbone(species[:owned], rows, *(one[:owned] for one in conditions))
    missing = len(species) - owned
    return {name: F.pad(values, (0, 0) * (values.ndim - 1) + (0, missing)) for name, values in outputs.items()}
