"""Cohesion binds atoms about as nature does, from the lone atom up to the bulk, where the frames do not say how."""

from dataclasses import astuple, dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from mlip.config.fields import number
from mlip.core import bonding
from mlip.models.geometry import Geometry
from mlip.models.spec import ExportInputs, ModelSpec, Parts, Reach, Tensors, Term, TermInputs
from mlip.models.terms.network import offset_table
from mlip.nn.neighborhood import Neighborhood
from mlip.nn.radial import Envelope

# These shape a new model's tables, which its file then holds. They suit measured energies of atomisation. Of two
# values, the first is for a short bond and the second for a long one. A short one counts in full over all the lengths
# that it has in a molecule, whose accuracy would show even the faint force that the knee lets through.
SOFTNESS = 0.13, 0.22  # √Å: a bond of length d fades over this times √d
LATE = 3.0, 1.0  # it is half gone so many such lengths beyond d
FULL = 0.82, 0.65  # what each of an element's usual neighbours counts towards saturation
IN_DIMER = 1.3, 1.1  # what the short bond of a dimer counts
LONG = 1.9  # Å
POLAR_SHORTENING = 0.09  # Å for each unit of electronegativity (Schomaker and Stevenson, 1941)
IONIC = 0.83  # eV for each valence and squared unit of electronegativity, after Pauling
LEAST_EXPONENT = 0.6
SATURATED = 1.15  # of the cohesive energy


@dataclass(frozen=True)
class Cohesion(Term):
    """Turns the network's energy of an atom into `bound * binding + gate * learned`.

    An atom's `strength` is an estimate of its binding energy. It grows as a power of a smooth count of its bonds, as in
    second-moment potentials, levels off at the element's usual count, and is greater for polar bonds. `bound` follows
    it from 0 for a lone atom to 1 at the element's `knee`, the least strength that is common in the training frames.
    So this term exerts almost no force inside the data, where any would cost accuracy. Outside, it only attracts.

    `gate` is `tanh(steepness * bound)`, so the network fades with the bonds and none of its guesses shapes a parting
    atom's curve. Where the frames show such atoms, the element's `reach` keeps the gate open up to the cutoff.
    """

    name = "cohesion"
    steepness: float = number(2.0, above=0, most=1000)
    onset: float = number(0.3, above=0, most=1000)  # the count of bonds below which `strength` is linear in it
    sharpness: float = number(30.0, above=0, most=1000)  # of the knee
    envelope: Envelope = Envelope(power=8.0, order=2.0)

    @classmethod
    def is_needed(cls, spec: ModelSpec) -> bool:
        return spec.arguments.cohesion

    def reach_in(self, spec: ModelSpec) -> Reach:
        return Reach(spec.cutoff, depth=1)

    def new_parts(self, spec: ModelSpec) -> Parts:
        elements = np.array(spec.elements, int)
        return {
            "binding_energies": offset_table(spec),  # the same tensor as `Network` has
            "bonds": torch.from_numpy(_bonds(elements)),
            "saturation": torch.from_numpy(self._saturation(elements, spec.cutoff)),
            "knee": torch.from_numpy(bonding.COHESIVE_ENERGIES[elements]),  # eV
            "reach": torch.zeros(len(elements), dtype=torch.float64),
        }

    def __call__(self, given: TermInputs, own: Parts) -> Tensors:
        geometry = given.geometry
        strength, closeness = self.strength(geometry, given.spec.cutoff, own)
        tables = own["binding_energies"], own["knee"], own["reach"]
        binding, knee, reach = (geometry.of_elements(table).to(geometry.dtype) for table in tables)
        level = 1 - F.softplus(1 - strength / knee, self.sharpness)
        bound = level * (1 + level) / 2  # bent, or the whole binding at the knee would bind a dimer too much
        gate = torch.tanh(self.steepness * bound + reach * closeness)
        return {"energies": bound * binding + (gate - 1) * given.earlier["energies"]}

    def strength(self, geometry: Geometry, cutoff: float, own: Parts) -> tuple[Tensor, Tensor]:
        """Return each atom's strength in eV, and a smooth count of all its neighbours."""
        edges, species = geometry.neighborhood, geometry.species
        pairs = edges.to_rows(species)[:, None] * len(own["bonds"]) + Neighborhood.of_neighbors(edges, species)
        offsets, rates, energies = (table.to(geometry.dtype).take(pairs) for table in own["bonds"].unbind(-1))
        lengths = torch.linalg.vector_norm(edges.edge_vectors, dim=-1)
        nearness = self.envelope((lengths / cutoff).square())
        counts = torch.sigmoid(offsets - rates * lengths) * nearness
        closeness, count, energy = (edges.to_atoms(values.sum(1)) for values in (nearness, counts, counts * energies))
        scale, exponent = own["saturation"].to(geometry.dtype)[species].unbind(1)
        per_bond = scale * (count + self.onset) ** exponent
        return energy * per_bond * (1 + (count * per_bond) ** 4) ** -0.25, closeness

    def can_export(self, spec: ModelSpec) -> bool:
        return self.envelope.is_polynomial

    def export(self, given: ExportInputs, own: Parts) -> Parts:
        offsets, rates, energies = own["bonds"].unbind(-1)
        return {
            "cohesion": [self.steepness, self.onset, self.sharpness],
            "cohesion_envelope": astuple(self.envelope),
            "bonds": torch.stack([offsets, rates, energies / own["knee"][:, None]], -1),
            "gates": torch.cat([own["saturation"], own["reach"][:, None]], 1),
        }

    def _saturation(self, elements: np.ndarray, cutoff: float) -> np.ndarray:
        """Return `a` and `b` [elements, 2], such that n bonds fill `a * n * (n + onset) ** b` of an atom.

        That is 1 at its usual count, and in a dimer the share of the cohesive energy that was measured.
        """
        within_cutoff = self.envelope(torch.from_numpy(bonding.BONDS[elements] / cutoff).square()).numpy()
        of_neighbor, in_dimer = (np.take(two, bonding.BONDS[elements] > LONG) for two in (FULL, IN_DIMER))
        full = of_neighbor * bonding.NEIGHBORS[elements] * within_cutoff.clip(min=0.05)
        share = (bonding.DIMER_ENERGIES / 2 / bonding.COHESIVE_ENERGIES)[elements].clip(min=1e-3)
        steps = np.log((in_dimer + self.onset) / (full.clip(min=1.5) + self.onset))
        exponent = np.where(full > 1.5, np.log(share * full / in_dimer) / steps, -1).clip(LEAST_EXPONENT - 1, 0)
        return np.stack([(full + self.onset) ** -exponent / full, exponent], 1)


def _bonds(elements: np.ndarray) -> np.ndarray:
    """Return `a`, `b` and `e` for an atom and a neighbour, [elements, elements, 3].

    At a length r their bond counts `sigmoid(a - b * r)`. An atom that such bonds saturate is bound by `e` eV.
    """
    own, other = elements[:, None], elements[None]
    is_inert = bonding.VALENCES[own] * bonding.VALENCES[other] == 0
    polarity = np.where(is_inert, 0, np.abs(bonding.ELECTRONEGATIVITIES[own] - bonding.ELECTRONEGATIVITIES[other]))
    length = (bonding.BONDS[own] + bonding.BONDS[other]) / 2 - POLAR_SHORTENING * polarity
    energy = bonding.COHESIVE_ENERGIES[own] + IONIC / 2 * bonding.VALENCES[own] * polarity**2
    energy = np.where(is_inert, np.minimum(energy, bonding.COHESIVE_ENERGIES[other]), energy)
    rate = 1 / (np.take(SOFTNESS, length > LONG) * np.sqrt(length))
    return np.stack([np.take(LATE, length > LONG) + rate * length, rate, SATURATED * energy], -1)
