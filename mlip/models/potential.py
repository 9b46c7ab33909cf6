"""A potential is the sum of its terms, with the derivatives of that sum."""

import math
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch
from ase.data import chemical_symbols
from torch import Tensor, nn

from mlip.core.conditions import State
from mlip.core.outputs import DERIVATIVES, USUAL
from mlip.graph.batch import Batch
from mlip.models.geometry import Geometry
from mlip.models.spec import Backbone, ExportInputs, ModelSpec, Parts, Tensors, Term, TermInputs
from mlip.models.terms.cohesion import Cohesion
from mlip.nn.layers import Layer
from mlip.system.torch_state import Seeded

# By output, as mlip.core.outputs declares them, with `energy` in float64. A frame with no volume has a stress of zero.
Prediction = dict[str, Tensor]


class Potential(Layer):
    """Holds the modules and tensors of all terms under their stored names, and hands each term its own."""

    backbone: Backbone
    reference_energies: Tensor  # [elements], or [heads, elements] if there are several; eV, float64
    binding_energies: Tensor  # the same: what an atom gains in a typical training frame, or zero if that is not known
    knee: Tensor  # [elements]; this and the next only with the term `Cohesion`
    reach: Tensor
    state_energies: Tensor  # [heads, knots], likewise; only with several states
    species_of_number: Tensor

    def __init__(
        self,
        spec: ModelSpec,
        precision: str = "float32",
        seed: int = 0,
        most: float = math.inf,
        side_outputs: Collection[str] = (),
    ) -> None:
        """Build it with new weights, of at `most` so many numbers. `side_outputs` train only their own readouts."""
        super().__init__()
        self.spec, self.precision, self.side_outputs = spec, precision, side_outputs
        self.dtype = torch.float64 if precision == "float64" else torch.float32
        with Seeded(seed, most):
            parts = [term.new_parts(spec) for term in spec.terms]
        self._part_names = [tuple(own) for own in parts]
        for name, part in (item for own in parts for item in own.items()):
            if isinstance(part, nn.Module):
                self.add_module(name, part.to(self.dtype))
            else:
                self.register_buffer(name, part)
        species = torch.full((len(chemical_symbols),), len(spec.elements))
        species[list(spec.elements)] = torch.arange(len(spec.elements))
        self.register_buffer("species_of_number", species, persistent=False)

    def forward(self, batch: Batch, outputs: Collection[str] = USUAL) -> Prediction:
        """Return these outputs, and any that the terms give at no further cost, such as charges.

        The result can be differentiated again in training mode, and by `batch.positions` if they require it.
        FSDP v1 is exact only because the backward pass for the forces happens in here.
        """
        if batch.owned is not None and self.spec.reach.needs_whole_frames:
            raise ValueError("this model needs whole frames")
        keep_graph = self.training or batch.positions.requires_grad
        has_derivatives = not DERIVATIVES.isdisjoint(outputs)
        with torch.set_grad_enabled(keep_graph or has_derivatives):
            geometry, found = self._terms(batch)
            energies = found["energies"] if batch.owned is None else found["energies"].where(batch.owned, 0)
            found |= {"energy": batch.sum_by_frame(energies), "energies": energies}
            if has_derivatives:
                found["forces"], found["stress"], found["virials"] = geometry.differentiate(energies.sum(), keep_graph)
        for name in {"descriptors", "virials"}.difference(outputs):
            found.pop(name, None)
        return found if keep_graph else {name: values.detach() for name, values in found.items()}

    @torch.no_grad()
    def strength(self, batch: Batch) -> Tensor:
        """Return the `strength` of the term `Cohesion`, [atoms] in eV, without running the network."""
        ((term, own),) = ((term, own) for term, own in self._terms_and_parts() if isinstance(term, Cohesion))
        return term.strength(self._geometry(batch, torch.float64), self.spec.cutoff, own)[0]

    def _geometry(self, batch: Batch, dtype: torch.dtype) -> Geometry:
        return Geometry(batch, self.species_of_number[batch.numbers], self.spec.reach.cutoff, dtype, self.is_traced)

    def _terms(self, batch: Batch) -> tuple[Geometry, Tensors]:
        geometry = self._geometry(batch, self.dtype)
        given = TermInputs(self.spec, geometry, {}, self.precision == "bf16", self.side_outputs)
        for term, own in self._terms_and_parts():
            for name, values in term(given, own).items():
                given.earlier[name] = given.earlier[name] + values if name in given.earlier else values
        return geometry, given.earlier

    def _terms_and_parts(self) -> Iterator[tuple[Term, Parts]]:
        # Looked up at each call, because FSDP, tracing and a move to a device all replace them.
        for term, names in zip(self.spec.terms, self._part_names, strict=True):
            yield term, {name: getattr(self, name) for name in names}

    def export(self, head: int, state: State) -> dict[str, Any]:
        """Return the model as named arrays for the native engine, if all its terms `can_export`."""
        weights = torch.from_numpy(self.spec.conditions.weights(np.array([(head, *state)])))
        given = ExportInputs(self.spec, head, state, weights)
        return {
            name: values for term, own in self._terms_and_parts() for name, values in term.export(given, own).items()
        }

    def offsets_of(self, head: int) -> tuple[Tensor, Tensor]:
        """Return views of one head's reference and binding energies, [elements] in eV."""
        shape = -1, len(self.spec.elements)
        return self.reference_energies.view(shape)[head], self.binding_energies.view(shape)[head]

    def modules_beside_backbone(self) -> list[nn.Module]:
        return [module for module in self.children() if module is not self.backbone]

    def side_parameter_names(self) -> set[str]:
        """Return the names of the parameters that only the `side_outputs` train."""
        prefixes = tuple(f"readouts.{name}." for name in self.side_outputs)
        return {name for name, _ in self.named_parameters() if name.startswith(prefixes)}
