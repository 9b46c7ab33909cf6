"""These terms give the energies that a frame's elements, head and state decide."""

from dataclasses import dataclass

import torch

from mlip.models.geometry import constant
from mlip.models.spec import ExportInputs, ModelSpec, Parts, Reach, Tensors, Term, TermInputs
from mlip.models.terms.network import Network, offset_table


@dataclass(frozen=True)
class ReferenceEnergies(Term):
    """Adds each element's reference energy. It is in float64, and so is the sum from here on."""

    name = "references"

    def new_parts(self, spec: ModelSpec) -> Parts:
        return {"reference_energies": offset_table(spec)}

    def __call__(self, given: TermInputs, own: Parts) -> Tensors:
        return {"energies": given.geometry.of_elements(own["reference_energies"])}

    def export(self, given: ExportInputs, own: Parts) -> Parts:
        return {"reference_energies": own["reference_energies"].view(-1, len(given.spec.elements))[given.head]}


@dataclass(frozen=True)
class StateEnergies(Term):
    """Shares a constant for each charge and each spin, such as a typical ionisation energy, among a frame's atoms."""

    name = "state_energies"

    @classmethod
    def is_needed(cls, spec: ModelSpec) -> bool:
        return len(spec.conditions.states) > 1

    def new_parts(self, spec: ModelSpec) -> Parts:
        shape = spec.conditions.head_count, len(spec.conditions.knots)
        return {"state_energies": torch.zeros(shape, dtype=torch.float64)}

    def __call__(self, given: TermInputs, own: Parts) -> Tensors:
        batch = given.geometry.batch
        of_frames = (given.geometry.knot_weights(given.spec.conditions) * own["state_energies"][batch.head]).sum(1)
        return {"energies": (of_frames / batch.sizes.clamp(min=1))[batch.frame_of_atom]}

    def export(self, given: ExportInputs, own: Parts) -> Parts:
        return {"state_energy": given.knot_weights[0] @ own["state_energies"][given.head]}


@dataclass(frozen=True)
class LoneAtoms(Term):
    """Gives a frame of one atom with no neighbour the energy that the data gave for its head, element and state.

    It replaces the sum of the others, so it comes last.
    """

    name = "lone_atoms"

    @classmethod
    def is_needed(cls, spec: ModelSpec) -> bool:
        return bool(spec.conditions.lone_atoms)

    def reach_in(self, spec: ModelSpec) -> Reach:
        return Reach(spec.cutoff, depth=1)

    def export(self, given: ExportInputs, own: Parts) -> Parts:
        known = {atom[:-1]: (1, atom.energy) for atom in given.spec.conditions.lone_atoms}
        return {"lone_atoms": [known.get((given.head, one, *given.state), (0, 0)) for one in given.spec.elements]}

    def __call__(self, given: TermInputs, own: Parts) -> Tensors:
        spec, batch = given.spec, given.geometry.batch
        assert batch.head is not None
        known = constant(spec.conditions.lone_atoms, batch.numbers.device)
        element = batch.sum_by_frame(batch.numbers) * (batch.sizes == 1)
        asked = torch.stack([batch.head.double(), element.double(), batch.values["charge"], batch.values["spin"]], 1)
        matches = (asked[:, None] == known[:, :4]).all(-1).double()
        is_known, energies = matches.sum(1)[batch.frame_of_atom], (matches @ known[:, 4])[batch.frame_of_atom]
        (network,) = (term for term in spec.terms if isinstance(term, Network))
        is_alone = 1 - network.bonded(given.geometry, spec.cutoff)
        return {"energies": is_known * is_alone * (energies - given.earlier["energies"])}
