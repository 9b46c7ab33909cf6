"""This is what an architecture must provide."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor, nn

from mlip.config.schema import ModelConfig
from mlip.models.spec import ModelSpec
from mlip.nn.neighborhood import Neighborhood


class Backbone(nn.Module):
    """An architecture turns species and edge vectors into numbers for each atom.

    For sharding, a module's parameters are used only inside its own forward, all of them on every call, and nothing
    branches on the data. A batch may have no atoms.
    """

    version: ClassVar[int] = 1  # that new models get. Older files come with theirs in `spec.version`
    Arguments: ClassVar[type] = ModelConfig  # what the user may set
    takes_rows: ClassVar[bool] = False  # see `Neighborhood`. Without it, training on a GPU gets no CUDA graphs
    # Whether `forward` has a third argument, [atoms, width], to add to its first scalars. A model of several heads or
    # states passes it. Without it, such a model tells them apart only in a readout of the descriptors.
    takes_conditions: ClassVar[bool] = False
    blocks: nn.ModuleList  # optional: the repeated layers, which are the units of sharding
    readout: nn.Module  # optional: what `finetune=readout` trains

    @dataclass(frozen=True)
    class Constants:
        """Holds the other numbers that the function depends on."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec

    def forward(self, species: Tensor, neighborhood: Neighborhood) -> dict[str, Tensor]:
        """Return `energies` [atoms] of order one, invariant `descriptors` [atoms, width], and any more [atoms, ...]."""
        raise NotImplementedError
