"""Predict atomic charges and their Coulomb energy, as in PhysNet (Unke and Meuwly, arXiv:1902.08408)."""

from dataclasses import dataclass

import torch
from ase import units

from mlip.config.fields import number
from mlip.models.spec import ModelSpec, Parts, Reach, Tensors, Term, TermInputs
from mlip.models.terms.ewald import smeared, smeared_energies
from mlip.nn.radial import Envelope


@dataclass(frozen=True)
class Charges(Term):
    """Shifts the network's charges evenly, so that they sum to the frame's. Their dipole is about the origin."""

    name = "charges"

    @classmethod
    def is_needed(cls, spec: ModelSpec) -> bool:
        return "charges" in spec.outputs

    def reach_in(self, spec: ModelSpec) -> Reach:
        return Reach(can_be_chunked=False)

    def can_export(self, spec: ModelSpec) -> bool:
        return True  # it adds no energy

    def __call__(self, given: TermInputs, own: Parts) -> Tensors:
        batch, raw = given.geometry.batch, given.earlier["charges"].double()
        sums, counts = batch.sum_by_frame(raw), batch.sum_by_frame(torch.ones_like(raw))  # of padding too
        shifts = ((batch.values["charge"] - sums) / counts.clamp(min=1))[batch.frame_of_atom]
        return {"charges": shifts, "dipole": batch.sum_by_frame((raw + shifts)[:, None] * batch.positions)}


@dataclass(frozen=True)
class Electrostatics(Term):
    """Adds the Coulomb energy of all charges, damped where atoms are bonded.

    It is summed in two parts: for Gaussian charges at any distance, and the rest over the neighbours.
    """

    name = "electrostatics"
    coulomb: float = number(units.Hartree * units.Bohr, above=0, most=1000)  # eV Å
    softening: float = number(1.0, least=0.01, most=100)  # Å: at close range, 1/r becomes 1/√(r² + this²)
    reach: float = number(0.5, above=0, most=1)  # of the damping, as a share of the cutoff
    width: float = number(0.22, least=0.01, most=1)  # of the Gaussians, likewise
    mesh_spacing: float = number(0.085, least=0.05, most=1)  # likewise
    switch: Envelope = Envelope(power=32.0)  # it takes away the few millionths that are left at the cutoff

    @classmethod
    def is_needed(cls, spec: ModelSpec) -> bool:
        return spec.arguments.electrostatics

    def reach_in(self, spec: ModelSpec) -> Reach:
        return Reach(spec.cutoff, needs_whole_frames=True)

    def __call__(self, given: TermInputs, own: Parts) -> Tensors:
        geometry, cutoff = given.geometry, given.spec.cutoff
        batch, neighborhood = geometry.batch, geometry.neighborhood
        charges, width, spacing = given.earlier["charges"], self.width * cutoff, self.mesh_spacing * cutoff
        lengths = torch.linalg.vector_norm(neighborhood.edge_vectors, dim=-1)
        rest = (self._damped(lengths, cutoff) - smeared(lengths, width)) * self.switch((lengths / cutoff).square())
        of_neighbors = neighborhood.to_atoms((rest * neighborhood.of_neighbors(charges.to(rest.dtype))).sum(1))
        long_range = smeared_energies
        if geometry.is_traced:
            from mlip.models.terms.ewald_operator import opaque_energies  # it uses torch's private hooks

            long_range = opaque_energies  # type: ignore[assignment]
        of_all = long_range(charges, *geometry.placed, batch.frame_of_atom, batch.pbc, width, spacing)
        return {"energies": self.coulomb * (charges * of_neighbors / 2 + of_all)}

    def _damped(self, lengths: torch.Tensor, cutoff: float) -> torch.Tensor:
        x = (lengths / (self.reach * cutoff)).clamp(max=1)
        share = x**3 * (10 - 15 * x + 6 * x**2)  # rises smoothly from 0 to 1
        return share / lengths + (1 - share) * (lengths.square() + self.softening**2).rsqrt()
