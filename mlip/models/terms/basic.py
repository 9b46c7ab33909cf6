"""The terms whose sum is an atom's energy. Those that only some models have are in charges.py and states.py.

A term is a frozen dataclass. Its fields are the constants of its formula, and a model file records them, so a default
here can change without changing an old model. What is fitted lives in the `Potential`.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import torch
from ase import units
from ase.data import covalent_radii
from torch import Tensor

from mlip.config.fields import number
from mlip.core.errors import UserError
from mlip.core.periodic_table import check_radii
from mlip.core.quantities import QUANTITIES
from mlip.graph.batch import BY_ATOM
from mlip.models.geometry import Geometry, constant
from mlip.nn.radial import Envelope

if TYPE_CHECKING:
    from mlip.models.potential import Potential

Outputs = dict[str, Tensor]  # [atoms, ...] by name
MAX_EXPONENTIALS = 100  # in the screening function
_RESERVED = {name for name, quantity in QUANTITIES.items() if quantity.is_optional}
_RESERVED |= {"virials", "forces_uncertainty", "energy_uncertainty"}


@dataclass(frozen=True)
class Term:
    name: ClassVar[str]  # in a model file

    def __call__(self, model: "Potential", geometry: Geometry, earlier: Outputs) -> Outputs:
        """`energies` [atoms] in eV, if it adds any, and other outputs. `earlier` has those of the terms before it."""
        raise NotImplementedError


@dataclass(frozen=True)
class Network(Term):
    """`bonded * (binding + learned)`, where `learned` is the backbone's output in eV.

    Where the data gave a lone atom's energy, that is the reference, and `bonded` rises from 0 to 1 as neighbours
    come within the cutoff. Otherwise the reference is a fit to bound atoms, `binding` is 0 and `bonded` is 1.
    """

    name = "network"
    # eV. `learned` levels off here, so far from the data the repulsion always wins.
    energy_limit: float = number(25.0, least=0.01, most=10**6)
    switch_steepness: float = number(4.0, above=0, most=1000)
    switch_envelope: Envelope = Envelope()

    def __call__(self, model: "Potential", geometry: Geometry, earlier: Outputs) -> Outputs:
        spec, batch = model.spec, geometry.batch
        conditions = model.conditioning(model.knot_weights(batch))[batch.frame_of_atom] if model.conditioning else None
        with torch.autocast(batch.numbers.device.type, torch.bfloat16, model.precision == "bf16", cache_enabled=False):
            outputs = self._learned(model, geometry, conditions)

        binding = geometry.of_elements(model.binding_energies).to(model.dtype)
        bonded = self.bonded(geometry, spec.cutoff).where(binding != 0, 1)
        share_of_limit = torch.tanh(outputs["energies"].to(model.dtype) * (spec.energy_scale / self.energy_limit))
        return outputs | {"energies": bonded * torch.add(binding, share_of_limit, alpha=self.energy_limit)}

    def bonded(self, geometry: Geometry, cutoff: float) -> Tensor:
        """[atoms]: 0 with no neighbour, and soon 1."""
        neighborhood = geometry.neighborhood
        closeness = self.switch_envelope(neighborhood.edge_vectors.square().sum(-1) / cutoff**2)
        return torch.tanh(self.switch_steepness * neighborhood.to_atoms(closeness.sum(1)))

    def _learned(self, model: "Potential", geometry: Geometry, conditions: Tensor | None) -> Outputs:
        species, is_told = geometry.species, conditions is not None and not model.conditioned_readout
        outputs = model.backbone(species, geometry.neighborhood, *([conditions] if is_told else []))
        if not isinstance(outputs, dict) or outputs["energies"].shape != species.shape:  # it would broadcast
            name = model.spec.arguments.name
            raise UserError(f"model={name} must return a dict whose energies have the shape [atoms]")
        outputs = {BY_ATOM + name if name in _RESERVED else name: values for name, values in outputs.items()}
        if model.conditioned_readout and conditions is not None:
            outputs["descriptors"] = outputs["descriptors"] + conditions
            outputs["energies"] = outputs["energies"] + model.conditioned_readout(outputs["descriptors"])
        for name, readout in model.readouts.items():
            features = outputs["descriptors"]
            # This view passes no gradient back. Neither would `detach`, but tracing.py has to remove those.
            outputs[name] = readout(features.view(features.dtype) if name in model.side_outputs else features)
        return outputs


@dataclass(frozen=True)
class References(Term):
    """Each element's reference energy. It is in float64, and so is the sum from here on."""

    name = "references"

    def __call__(self, model: "Potential", geometry: Geometry, earlier: Outputs) -> Outputs:
        return {"energies": geometry.of_elements(model.reference_energies)}


@dataclass(frozen=True)
class Repulsion(Term):
    """The screened nuclear repulsion of Ziegler, Biersack and Littmark (1985), which keeps atoms from collapsing."""

    name = "repulsion"
    coulomb: float = number(units.Hartree * units.Bohr, above=0, most=1000)  # eV Å
    screening_length: float = number(0.46850, least=0.001, most=100)  # Å
    charge_exponent: float = number(0.23, least=0, most=4)
    weights: tuple[float, ...] = number((0.18175, 0.50986, 0.28022, 0.02817), least=0, most=100)
    rates: tuple[float, ...] = number((3.19980, 0.94229, 0.40290, 0.20162), least=0, most=1000)
    # Of the sum of two radii. Short of even a compressed double bond: the onset is too steep for the network to
    # cancel, so inside the data it would show as a force error.
    reach: float = number(0.7, above=0, most=10)
    switch: Envelope = Envelope(power=4.0, order=3.0)
    radii: tuple[float, ...] = number(tuple(covalent_radii.tolist()), above=0, most=100)  # Å, by atomic number

    def __post_init__(self) -> None:
        if not 1 <= len(self.weights) == len(self.rates) <= MAX_EXPONENTIALS:
            raise UserError(f"repulsion.weights and repulsion.rates must have one length, from 1 to {MAX_EXPONENTIALS}")
        check_radii(self.radii, "repulsion.radii")

    def __call__(self, model: "Potential", geometry: Geometry, earlier: Outputs) -> Outputs:
        numbers, cutoff = geometry.batch.numbers, model.spec.cutoff
        edge_index, vectors = geometry.pairs(within=self.ends(numbers[geometry.batch.edge_index], cutoff))
        if not vectors.shape[0]:
            return {}
        numbers = numbers[edge_index]
        half = self.halves(numbers, torch.linalg.vector_norm(vectors, dim=1), self.ends(numbers, cutoff))
        return {"energies": geometry.to_atoms(edge_index, half, half)}

    def ends(self, numbers: Tensor, cutoff: float) -> Tensor:
        """[pairs], Å: how far it reaches between these atomic numbers, [2, pairs]."""
        return (self.reach * constant(self.radii, numbers.device)[numbers].sum(0)).clamp(max=cutoff)

    def halves(self, numbers: Tensor, distances: Tensor, ends: Tensor) -> Tensor:
        """[pairs], eV: each atom's share."""
        weights, rates = (constant(values, numbers.device) for values in (self.weights, self.rates))
        charges = numbers.double()
        reduced = distances * charges.pow(self.charge_exponent).sum(0) / self.screening_length
        screened = (weights * torch.exp(-rates * reduced[:, None])).sum(1)
        switch = self.switch((distances / ends).square())
        return self.coulomb * charges[0] * charges[1] / distances * screened * switch / 2
