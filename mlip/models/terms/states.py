"""The terms that only a model of several charges or spins has."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from mlip.models.geometry import Geometry, constant
from mlip.models.terms.basic import Network, Outputs, Term

if TYPE_CHECKING:
    from mlip.models.potential import Potential


@dataclass(frozen=True)
class StateEnergies(Term):
    """A constant for each charge and each spin, such as a typical ionisation energy, shared among a frame's atoms."""

    name = "state_energies"

    def __call__(self, model: "Potential", geometry: Geometry, earlier: Outputs) -> Outputs:
        batch = geometry.batch
        assert batch.head is not None
        of_frames = (model.knot_weights(batch) * model.state_energies[batch.head]).sum(1)
        return {"energies": (of_frames / batch.sizes.clamp(min=1))[batch.frame_of_atom]}


@dataclass(frozen=True)
class LoneAtoms(Term):
    """A frame of one atom with no neighbour gets the energy that the data gave for its head, element and state.

    It replaces the sum of the others, so it comes last.
    """

    name = "lone_atoms"

    def __call__(self, model: "Potential", geometry: Geometry, earlier: Outputs) -> Outputs:
        batch = geometry.batch
        assert batch.head is not None
        known = constant(model.spec.conditions.lone_atoms, batch.numbers.device)
        element = batch.sum_by_frame(batch.numbers) * (batch.sizes == 1)
        asked = torch.stack([batch.head.double(), element.double(), batch.values["charge"], batch.values["spin"]], 1)
        matches = (asked[:, None] == known[:, :4]).all(-1).double()
        is_known, energies = matches.sum(1)[batch.frame_of_atom], (matches @ known[:, 4])[batch.frame_of_atom]
        (network,) = (term for term in model.spec.terms if isinstance(term, Network))
        is_alone = 1 - network.bonded(geometry, model.spec.cutoff)
        return {"energies": is_known * is_alone * (energies - earlier["energies"])}
