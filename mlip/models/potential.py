"""A potential: the sum of its terms, and the derivatives of that sum."""

import logging
import math
import time
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import torch
from ase.data import chemical_symbols
from torch import Tensor, nn

from mlip.core.conditions import interpolation
from mlip.core.errors import first_line
from mlip.core.registry import ARCHITECTURES
from mlip.graph.batch import Batch
from mlip.models.backbone import Backbone, ModelSpec
from mlip.models.geometry import Geometry, constant
from mlip.models.terms.basic import Outputs
from mlip.nn.conditioning import Conditioning
from mlip.nn.layers import Layer, mlp_readout
from mlip.nn.neighborhood import Neighborhood
from mlip.system.torch_state import Seeded

if TYPE_CHECKING:
    from mlip.models.compile.compiled import CompiledPotential

log = logging.getLogger(__name__)

# By name: each quantity that the model predicts, in its declared shape and unit, with `energy` in float64; `energies`
# [atoms]; and any further output [atoms, ...] of a term. The stress of a frame with no volume is zero.
Prediction = dict[str, Tensor]


class Potential(Layer):
    """Holds all that is fitted. The formulas are in `spec.terms`."""

    reference_energies: Tensor  # [elements], or [heads, elements] if there are several; eV, float64
    binding_energies: Tensor  # the same; zero unless a lone atom fixed the element's reference energy
    state_energies: Tensor  # [heads, knots], likewise; only with several states
    species_of_number: Tensor

    def __init__(self, spec: ModelSpec, precision: str = "float32", seed: int = 0, most: float = math.inf) -> None:
        """`most` bounds the elements of the tensors, for a spec that is not trusted."""
        super().__init__()
        self.spec, self.precision = spec, precision
        self.dtype = torch.float64 if precision == "float64" else torch.float32
        architecture = ARCHITECTURES[spec.arguments.name]
        heads, knots = spec.conditions.head_count, len(spec.conditions.knots)
        with Seeded(seed, most):
            self.backbone: Backbone = architecture(spec)
            self.conditioning = Conditioning(knots, spec.width) if knots else None
            is_late = knots and not self.backbone.takes_conditions
            self.conditioned_readout = mlp_readout(spec.width, spec.width_ratio) if is_late else None
            self.readouts = nn.ModuleDict({name: mlp_readout(spec.width, spec.width_ratio) for name in spec.outputs})
        self.to(self.dtype)  # before the buffers that stay in float64
        self.compiled: CompiledPotential | None = None  # it takes the batches that are padded for it
        self.neighborhood_kind = Neighborhood
        self.gives_virials = False  # by atom, as `Geometry.differentiate` has them
        self.gives_descriptors = False  # beside the forces, from the same pass
        self.side_outputs: Collection[str] = ()  # those of `spec.outputs` whose loss trains only their own readout

        species = torch.full((len(chemical_symbols),), len(spec.elements))
        species[list(spec.elements)] = torch.arange(len(spec.elements))
        self.register_buffer("species_of_number", species, persistent=False)
        shape = (heads, len(spec.elements)) if heads > 1 else (len(spec.elements),)
        self.register_buffer("reference_energies", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("binding_energies", torch.zeros(shape, dtype=torch.float64))
        if len(spec.conditions.states) > 1:
            self.register_buffer("state_energies", torch.zeros(heads, knots, dtype=torch.float64))

    def offsets_of(self, head: int) -> tuple[Tensor, Tensor]:
        """Views of one head's reference and binding energies: [elements]."""
        shape = -1, len(self.spec.elements)
        return self.reference_energies.view(shape)[head], self.binding_energies.view(shape)[head]

    def offsets(self, batch: Batch) -> Tensor:
        """Return the sum of each frame's reference and binding energies, [frames] in eV."""
        table = (self.reference_energies + self.binding_energies).view(-1, len(self.spec.elements))
        heads = 0 if batch.head is None else batch.head[batch.frame_of_atom]
        return batch.sum_by_frame(table[heads, self.species_of_number[batch.numbers]])

    def knot_weights(self, batch: Batch) -> Tensor:
        """[frames, knots], as `Conditions.weights`."""
        conditions, device = self.spec.conditions, batch.numbers.device
        assert batch.head is not None
        points = torch.stack([batch.head.double(), batch.values["charge"], batch.values["spin"]], 1)
        axes = constant(tuple(knot.axis for knot in conditions.knots), device)
        return interpolation(points.index_select(1, axes), constant(conditions.hats, device))

    def try_compiling(self, units: Sequence[nn.Module] = (), in_rows: bool = False) -> None:
        """`units` are the modules that FSDP is going to gather one by one. Batches `in_rows` come with a `Shape`."""
        start = time.monotonic()
        try:
            from mlip.models.compile.compiled import (
                CompiledPotential,  # slow to import, and it uses torch's private hooks
            )

            self.compiled = CompiledPotential(self, units, in_rows)
        except Exception as error:  # no compiler, or any of the many ways in which compilation fails: eager still works
            log.warning("not compiling, because it failed: %s", first_line(error))
        else:
            log.info("Compiled in %.0f s", time.monotonic() - start)

    def forward(self, batch: Batch) -> Prediction:
        """The result can be differentiated again in training mode, and by `batch.positions` if they require it.

        FSDP v1 is exact only because the backward pass for the forces happens in here.
        """
        if self.compiled and batch.is_padding is not None:
            return self.compiled(self, batch)
        keep_graph = self.training or batch.positions.requires_grad
        with torch.enable_grad():
            geometry, outputs = self._terms(batch)
            energies = outputs["energies"] if batch.owned is None else outputs["energies"].where(batch.owned, 0)
            forces, stress, virials = geometry.differentiate(energies.sum(), keep_graph)
        descriptors = outputs.pop("descriptors", None)
        if self.gives_descriptors and descriptors is not None:
            is_owned = batch.owned
            outputs["descriptors"] = descriptors if is_owned is None else descriptors.where(is_owned[:, None], 0)
        outputs |= {"energy": batch.sum_by_frame(energies), "energies": energies, "forces": forces, "stress": stress}
        outputs |= {"virials": virials} if self.gives_virials else {}
        return outputs if keep_graph else {name: values.detach() for name, values in outputs.items()}

    @torch.no_grad()
    def descriptors(self, batch: Batch) -> Tensor:
        """[atoms, width]"""
        return self._terms(batch)[1]["descriptors"]

    def _terms(self, batch: Batch) -> tuple[Geometry, Outputs]:
        species = self.species_of_number[batch.numbers]
        geometry = Geometry(batch, species, self.spec.cutoff, self.dtype, self.neighborhood_kind)
        outputs: Outputs = {}
        for term in self.spec.terms:
            for name, values in term(self, geometry, outputs).items():
                outputs[name] = outputs[name] + values if name in outputs else values
        return geometry, outputs
