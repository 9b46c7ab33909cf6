"""The repulsion of nuclei keeps atoms from collapsing."""

from dataclasses import astuple, dataclass

import numpy as np
import torch
from ase import units
from ase.data import covalent_radii
from torch import Tensor

from mlip.config.fields import number
from mlip.core.errors import UserError
from mlip.core.periodic_table import check_by_number
from mlip.models.geometry import constant
from mlip.models.spec import ExportInputs, ModelSpec, Parts, Reach, Tensors, Term, TermInputs
from mlip.nn.radial import Envelope

MAX_EXPONENTIALS = 100  # in the screening function


@dataclass(frozen=True)
class Repulsion(Term):
    """Adds the screened Coulomb energy of Ziegler, Biersack and Littmark (1985) between atoms that are very close."""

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
        check_by_number(self.radii, "repulsion.radii")

    def reach_in(self, spec: ModelSpec) -> Reach:
        return Reach(spec.cutoff, depth=1)

    def __call__(self, given: TermInputs, own: Parts) -> Tensors:
        geometry, numbers, cutoff = given.geometry, given.geometry.batch.numbers, given.spec.cutoff
        edge_index, vectors = geometry.pairs(within=self.ends(numbers[geometry.batch.edge_index], cutoff))
        if not vectors.shape[0]:
            return {}
        numbers = numbers[edge_index]
        half = self.halves(numbers, torch.linalg.vector_norm(vectors, dim=1), self.ends(numbers, cutoff))
        return {"energies": geometry.to_atoms(edge_index, half, half)}

    def export(self, given: ExportInputs, own: Parts) -> Parts:
        numbers = np.array(given.spec.elements)
        return {
            "repulsion_radii": self.reach * np.take(self.radii, numbers),
            "repulsion_envelope": astuple(self.switch),
            "nuclear_charges": self.coulomb**0.5 * numbers,
            "screenings": numbers**self.charge_exponent / self.screening_length,
            "screening_weights": self.weights,
            "screening_rates": self.rates,
        }

    def ends(self, numbers: Tensor, cutoff: float) -> Tensor:
        """Return the distance at which it ends, [pairs] in Å, between the atomic `numbers` [2, pairs]."""
        return (self.reach * constant(self.radii, numbers.device)[numbers].sum(0)).clamp(max=cutoff)

    def halves(self, numbers: Tensor, distances: Tensor, ends: Tensor) -> Tensor:
        """Return each atom's half of the energy of its pair, [pairs] in eV."""
        weights, rates = (constant(values, numbers.device) for values in (self.weights, self.rates))
        charges = numbers.double()
        reduced = distances * charges.pow(self.charge_exponent).sum(0) / self.screening_length
        screened = (weights * torch.exp(-rates * reduced[:, None])).sum(1)
        switch = self.switch((distances / ends).square())
        return self.coulomb * charges[0] * charges[1] / distances * screened * switch / 2
