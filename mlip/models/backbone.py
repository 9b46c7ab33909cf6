"""What an architecture must provide, and what it is built from."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from torch import Tensor, nn

from mlip.config.schema import ModelConfig
from mlip.core.conditions import Conditions
from mlip.core.registry import ARCHITECTURES
from mlip.models.terms.basic import Network, References, Repulsion, Term
from mlip.models.terms.charges import Charges, Electrostatics
from mlip.models.terms.states import LoneAtoms, StateEnergies
from mlip.nn.neighborhood import Neighborhood

# By their names in a model file, and in the order of their sum.
TERMS: dict[str, type[Term]] = {
    term.name: term for term in (Network, References, Repulsion, StateEnergies, Charges, Electrostatics, LoneAtoms)
}


@dataclass(frozen=True)
class ModelSpec:
    """All that a potential's function depends on, apart from its tensors. A model file records the whole of it."""

    arguments: Any  # the architecture's `Arguments`: the `model.*` keys
    constants: Any  # the architecture's `Constants`
    version: int  # of the architecture
    elements: tuple[int, ...]  # atomic numbers; an element's position here is its species
    terms: tuple[Term, ...]
    outputs: tuple[str, ...] = ()  # the quantities that are read off the descriptors
    mean_neighbors: float = 16.0
    energy_scale: float = 1.0  # eV for a backbone output of 1
    conditions: Conditions = field(default_factory=Conditions)

    @classmethod
    def new(cls, arguments: ModelConfig, elements: tuple[int, ...], **others: Any) -> "ModelSpec":
        """With today's version, constants and terms."""
        architecture = ARCHITECTURES[arguments.name]
        terms = Network(), References(), Repulsion()
        return cls(arguments, architecture.Constants(), architecture.version, elements, terms, **others).completed()

    def needed_terms(self) -> dict[str, bool]:
        """For each term that only some models have, whether this one must."""
        return {
            StateEnergies.name: len(self.conditions.states) > 1,
            Charges.name: "charges" in self.outputs,
            Electrostatics.name: self.arguments.electrostatics,
            LoneAtoms.name: bool(self.conditions.lone_atoms),
        }

    def completed(self) -> "ModelSpec":
        """With any of the `needed_terms` that it lacks."""
        has, needed = {term.name: term for term in self.terms}, self.needed_terms()
        terms = (has.get(name) or kind() for name, kind in TERMS.items() if needed.get(name, name in has))
        return replace(self, terms=tuple(terms))

    @property
    def extras(self) -> tuple[str, ...]:
        """What its batches must hold beyond the usual; see `Frames.batch`."""
        labels = ("dipole", "charges") if "charges" in self.outputs else ()
        has_inputs = labels or self.conditions.knots or self.conditions.lone_atoms
        return ("head", "charge", "spin", *labels) if has_inputs else ()

    @property
    def cutoff(self) -> float:
        return self.arguments.cutoff

    @property
    def width(self) -> int:
        return self.arguments.width

    @property
    def size(self) -> str:
        """The settings that decide the memory of the weights, for a message."""
        return f"model.width={self.width} and model.layers={self.arguments.layers}"

    @property
    def width_ratio(self) -> float:
        """μP's multiplier. It lives here, not on the parameters, which FSDP replaces."""
        return self.width / (self.arguments.base_width or self.width)


class Backbone(nn.Module):
    """An architecture: species and edge vectors in, numbers for each atom out.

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
        """Other numbers that the function depends on."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec

    def forward(self, species: Tensor, neighborhood: Neighborhood) -> dict[str, Tensor]:
        """`energies` [atoms], of order one; the invariant `descriptors` [atoms, width]; any more as [atoms, ...]."""
        raise NotImplementedError
