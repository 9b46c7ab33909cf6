"""Untrained potentials, and small structures that are hard in different ways."""

import numpy as np
import torch
from ase import Atoms
from ase.build import bulk, fcc111, molecule

from mlip.config.schema import build_section
from mlip.graph.batch import build_batch
from mlip.models.potential import Potential
from mlip.models.spec import ModelSpec

CUTOFF = 4.0
ELEMENTS = (1, 6, 8, 29)


def make(name, precision="float64", layers=3):
    name, _, max_l = name.partition("-l")
    keys = {"name": name, "width": 8, "layers": layers, "cutoff": CUTOFF} | ({"max_l": max_l} if max_l else {})
    spec = ModelSpec.new(build_section("model", {f"model.{key}": value for key, value in keys.items()}), ELEMENTS)
    potential = Potential(spec, precision).eval()
    potential.reference_energies.copy_(torch.tensor([-13.6, -1030.0, -2040.0, -1e6]))
    potential.binding_energies.copy_(torch.tensor([-2.0, -6.0, -3.0, 0.0]))
    potential.reach[1] = 0.2
    generator = torch.Generator().manual_seed(0)
    for parameter in potential.parameters():  # biases start at zero, which would hide their mistakes
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    return potential


def predict(potential, *structures):
    return potential(build_batch(structures, CUTOFF))


def crystal():
    """Triclinic, smaller than the cutoff, and with one pair close enough to feel the repulsion."""
    cell = [[3.1, 0.2, 0.0], [0.7, 3.3, 0.1], [0.3, -0.5, 3.6]]
    return Atoms("COHH", [[0, 0, 0], [1.0, 0.3, 0.2], [1.7, 1.9, 1.2], [0.2, 1.4, 2.3]], cell=cell, pbc=True)


def geometries():
    slab = fcc111("Cu", (1, 2, 2), vacuum=1.0)
    slab.rattle(0.1)
    wire = Atoms("CO", [[0, 0, 0], [1.3, 0.4, 0]], cell=[[2.6, 0, 0], [0, 0, 0], [0, 0, 0]], pbc=[True, False, False])
    left_handed = crystal()
    left_handed.cell = left_handed.cell[[1, 0, 2]]
    lone = molecule("H2O") + Atoms("C", [[20, 0, 0]])
    return [crystal(), slab, wire, left_handed, molecule("CH3OH"), lone, Atoms("H"), bulk("Cu", a=3.5)]


def close(a, b, tolerance=1e-9):
    np.testing.assert_allclose(a, b, rtol=0, atol=tolerance)
