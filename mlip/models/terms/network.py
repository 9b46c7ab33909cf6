"""This is the learned part of the energy."""

from dataclasses import astuple, dataclass

import torch
from torch import Tensor, nn

from mlip.config.fields import number
from mlip.core.errors import UserError
from mlip.core.outputs import ARCHITECTURE_KEYS
from mlip.core.registry import ARCHITECTURES
from mlip.models.architectures.tesseral_export import export_tesseral
from mlip.models.geometry import Geometry
from mlip.models.spec import ExportInputs, ModelSpec, Parts, Reach, Tensors, Term, TermInputs
from mlip.nn.ghosts import on_owned_atoms
from mlip.nn.layers import Conditioning, mlp_readout
from mlip.nn.radial import Envelope


def offset_table(spec: ModelSpec) -> Tensor:
    """Return float64 zeros for an energy of each element: [elements], or [heads, elements] if there are several."""
    return torch.zeros(spec.conditions.head_count, len(spec.elements), dtype=torch.float64).squeeze(0)


@dataclass(frozen=True)
class Network(Term):
    """Gives each atom `learned`, the backbone's output in eV, which the term `Cohesion` then binds.

    Without that term it gives `bonded * (binding + learned)`. Where the data gave a lone atom's energy, that is the
    reference, and `bonded` rises from 0 to 1 as neighbours come within the cutoff. Otherwise the reference is a fit to
    bound atoms, `binding` is 0 and `bonded` is 1.
    """

    name = "network"
    # eV. `learned` levels off here, so far from the data the repulsion always wins.
    energy_limit: float = number(25.0, least=0.01, most=10**6)
    switch_steepness: float = number(4.0, above=0, most=1000)
    switch_envelope: Envelope = Envelope()

    def reach_in(self, spec: ModelSpec) -> Reach:
        # Nothing binds another package's architecture to one step between neighbours in each layer.
        return Reach(spec.cutoff, spec.arguments.layers, can_be_chunked=spec.arguments.name in ARCHITECTURES.built_in)

    def new_parts(self, spec: ModelSpec) -> Parts:
        parts = {"backbone": ARCHITECTURES[spec.arguments.name](spec), "binding_energies": offset_table(spec)}
        if knots := len(spec.conditions.knots):
            parts["conditioning"] = Conditioning(knots, spec.width)
            if not parts["backbone"].takes_conditions:
                parts["conditioned_readout"] = mlp_readout(spec.width, spec.width_ratio)
        readouts = nn.ModuleDict({name: mlp_readout(spec.width, spec.width_ratio) for name in spec.outputs})
        return parts | {"readouts": readouts}

    def __call__(self, given: TermInputs, own: Parts) -> Tensors:
        spec, geometry, conditions = given.spec, given.geometry, None
        if "conditioning" in own:
            conditions = own["conditioning"](geometry.knot_weights(spec.conditions))[geometry.batch.frame_of_atom]
        with torch.autocast(geometry.species.device.type, torch.bfloat16, given.in_bf16, cache_enabled=False):
            outputs = _learned(given, own, conditions)

        share_of_limit = torch.tanh(outputs["energies"].to(geometry.dtype) * (spec.energy_scale / self.energy_limit))
        if spec.arguments.cohesion:
            return outputs | {"energies": self.energy_limit * share_of_limit}
        binding = geometry.of_elements(own["binding_energies"]).to(geometry.dtype)
        bonded = self.bonded(geometry, spec.cutoff).where(binding != 0, 1)
        return outputs | {"energies": bonded * torch.add(binding, share_of_limit, alpha=self.energy_limit)}

    def bonded(self, geometry: Geometry, cutoff: float) -> Tensor:
        """Return a switch for each atom, which is 0 with no neighbour and soon rises to 1."""
        neighborhood = geometry.neighborhood
        closeness = self.switch_envelope(neighborhood.edge_vectors.square().sum(-1) / cutoff**2)
        return torch.tanh(self.switch_steepness * neighborhood.to_atoms(closeness.sum(1)))

    def can_export(self, spec: ModelSpec) -> bool:
        return (
            spec.arguments.name == "tesseral"
            and spec.constants.envelope.is_polynomial
            and self.switch_envelope.is_polynomial
        )

    def export(self, given: ExportInputs, own: Parts) -> Parts:
        conditions = own["conditioning"](given.knot_weights) if "conditioning" in own else None
        return export_tesseral(own["backbone"], conditions) | {
            "energy_limit": self.energy_limit,
            "energy_scale": given.spec.energy_scale,
            "switch_steepness": self.switch_steepness,
            "switch_envelope": astuple(self.switch_envelope),
            "binding_energies": own["binding_energies"].view(-1, len(given.spec.elements))[given.head],
        }


def _learned(given: TermInputs, own: Parts, conditions: Tensor | None) -> Tensors:
    """Return the outputs of the backbone, and of the readouts of its descriptors."""
    geometry, is_told = given.geometry, conditions is not None and "conditioned_readout" not in own
    inputs = geometry.species, geometry.neighborhood, *([conditions] if is_told else [])
    ghosts, backbone = geometry.batch.ghosts, own["backbone"]
    outputs = on_owned_atoms(backbone, ghosts, *inputs) if ghosts else backbone(*inputs)  # type: ignore[arg-type]
    if not isinstance(outputs, dict) or outputs["energies"].shape != geometry.species.shape:  # it would broadcast
        raise UserError(f"model={given.spec.arguments.name} must return a dict whose energies have the shape [atoms]")
    outputs = {ARCHITECTURE_KEYS.get(name, name): values for name, values in outputs.items()}
    if conditions is not None and not is_told:
        outputs["descriptors"] = outputs["descriptors"] + conditions
        outputs["energies"] = outputs["energies"] + own["conditioned_readout"](outputs["descriptors"])
    for name, readout in own["readouts"].items():
        features = outputs["descriptors"]
        # This view passes no gradient back. Neither would `detach`, but tracing.py has to remove those.
        outputs[name] = readout(features.view(features.dtype) if name in given.side_outputs else features)
    return outputs
