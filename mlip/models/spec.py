"""A potential is made of an architecture, and of the terms whose sum is an atom's energy."""

import functools
import pkgutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from torch import Tensor, nn

from mlip.config.schema import ModelConfig
from mlip.core.conditions import Conditions, State
from mlip.core.registry import ARCHITECTURES
from mlip.models.geometry import Geometry
from mlip.nn.neighborhood import Neighborhood

# The terms by their names in a model file, in the order of their sum.
TERMS = {
    "network": "mlip.models.terms.network:Network",
    "cohesion": "mlip.models.terms.cohesion:Cohesion",
    "references": "mlip.models.terms.references:ReferenceEnergies",
    "repulsion": "mlip.models.terms.repulsion:Repulsion",
    "state_energies": "mlip.models.terms.references:StateEnergies",
    "charges": "mlip.models.terms.charges:Charges",
    "electrostatics": "mlip.models.terms.charges:Electrostatics",
    "lone_atoms": "mlip.models.terms.references:LoneAtoms",
}

Tensors = dict[str, Tensor]
Parts = Mapping[str, Any]  # a term's own modules and tensors, by their names in a model file


@dataclass(frozen=True)
class Reach:
    """Says what an atom's energy depends on. The default is its own element alone."""

    cutoff: float = 0.0  # Å, of the neighbour list
    depth: int = 0  # how many steps from neighbour to neighbour
    needs_whole_frames: bool = False  # the energy depends on atoms at any distance
    can_be_chunked: bool = True  # every other output too is sure to depend on no atom beyond `depth`

    def __or__(self, other: "Reach") -> "Reach":
        whole = self.needs_whole_frames or other.needs_whole_frames
        chunked = self.can_be_chunked and other.can_be_chunked and not whole
        return Reach(max(self.cutoff, other.cutoff), max(self.depth, other.depth), whole, chunked)


@dataclass(frozen=True)
class TermInputs:
    spec: "ModelSpec"
    geometry: Geometry
    earlier: Tensors  # the sum of the outputs of the terms so far
    in_bf16: bool = False  # the network's products are rounded
    side_outputs: Collection[str] = ()  # those of `spec.outputs` whose loss trains only their own readout


@dataclass(frozen=True)
class ExportInputs:
    """Says for which head and state a model is turned into arrays for the native engine."""

    spec: "ModelSpec"
    head: int
    state: State
    knot_weights: Tensor  # [1, knots], of the head and the state


@dataclass(frozen=True)
class Term:
    """A term is one part of the energy. A model file records its fields, so a new default changes no stored model."""

    name: ClassVar[str]  # its key in `TERMS`

    @classmethod
    def is_needed(cls, spec: "ModelSpec") -> bool | None:
        """Return whether a model must have this term, or None if all new models get it and stored ones may lack it."""
        return None

    def reach_in(self, spec: "ModelSpec") -> Reach:
        return Reach()

    def new_parts(self, spec: "ModelSpec") -> Mapping[str, nn.Module | Tensor]:
        """Return the modules that this term trains and the float64 tensors that are fitted, by their stored names."""
        return {}

    def __call__(self, given: TermInputs, own: Parts) -> Tensors:
        """Return what it adds to `energies`, [atoms] in eV, and to any other output."""
        raise NotImplementedError

    def can_export(self, spec: "ModelSpec") -> bool:
        """Return whether `export` holds all of this term's energy. Otherwise the model runs in torch."""
        return type(self).export is not Term.export

    def export(self, given: ExportInputs, own: Parts) -> Parts:
        """Return its named arrays or numbers for the native engine, which refuses a name that it does not know."""
        return {}


def term_class(name: str) -> type[Term]:
    return pkgutil.resolve_name(TERMS[name])


@dataclass(frozen=True)
class ModelSpec:
    """Holds all that a potential's function depends on, apart from its tensors. A model file records all of it."""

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
        """Return a spec with today's version, constants and terms."""
        architecture, terms = ARCHITECTURES[arguments.name], tuple(term_class(name)() for name in TERMS)
        return cls(arguments, architecture.Constants(), architecture.version, elements, terms, **others).completed()

    def completed(self) -> "ModelSpec":
        """Return the spec with the terms that it needs, without those that it must not have, and all in order."""
        has = {term.name: term for term in self.terms}
        needs = {name: term_class(name).is_needed(self) for name in TERMS}
        names = (name for name, is_needed in needs.items() if is_needed or (is_needed is None and name in has))
        return replace(self, terms=tuple(has.get(name) or term_class(name)() for name in names))

    @functools.cached_property
    def reach(self) -> Reach:
        """Return the reach of all terms together. Neighbour lists must have its cutoff."""
        return functools.reduce(Reach.__or__, (term.reach_in(self) for term in self.terms))

    @property
    def extras(self) -> tuple[str, ...]:
        """Return what its batches must hold beyond the usual; see `Frames.batch`."""
        labels = ("dipole", "charges") if "charges" in self.outputs else ()
        has_inputs = labels or self.conditions.knots or self.conditions.lone_atoms
        return ("head", "charge", "spin", *labels) if has_inputs else ()

    @property
    def cutoff(self) -> float:
        """Return the network's cutoff in Å. Another term may reach further."""
        return self.arguments.cutoff

    @property
    def width(self) -> int:
        return self.arguments.width

    @property
    def size(self) -> str:
        """Return the settings that decide the memory of the weights, for a message."""
        return f"model.width={self.width} and model.layers={self.arguments.layers}"

    @property
    def width_ratio(self) -> float:
        """Return μP's multiplier. It lives here, not on the parameters, which FSDP replaces."""
        return self.width / (self.arguments.base_width or self.width)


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
