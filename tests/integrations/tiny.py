"""Untrained models and small structures."""

import dataclasses

import numpy as np
import torch
from ase.build import bulk

from mlip.core.registry import ARCHITECTURES
from mlip.models.file.model_file import ModelFile, read_model
from mlip.models.potential import Potential
from mlip.models.spec import ModelSpec
from mlip.models.uncertainty import Uncertainty


def tiny_model(path, seed=0, cutoff=4.0, elements=(1, 8, 29, 79), name="painn", layers=2, **switches):
    arguments = ARCHITECTURES[name].Arguments(name, width=8, layers=layers, cutoff=cutoff, **switches)
    spec = ModelSpec.new(arguments, elements, outputs=("charges",) if arguments.electrostatics else ())
    potential, random = Potential(spec, seed=seed), torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in potential.parameters():  # some start at zero
            parameter += 0.1 * torch.randn(parameter.shape, generator=random)
        potential.reference_energies -= 10.0 * torch.tensor(elements)
    ModelFile(spec, potential.state_dict(), {}).save(path)
    return path


def with_uncertainty(path):
    """A made-up one, which depends on every descriptor, on the force and on the element."""
    file, rng = read_model(path), np.random.default_rng(0)
    elements, width = len(file.spec.elements), file.spec.width
    shape = rng.normal(size=(elements, width)), rng.normal(size=(elements, width, width)) / width
    examples = rng.normal(size=(elements, 5, width)), np.array([0.1])
    law = np.array([0.01, 0.1]), np.array([1.2, 0.4]), rng.uniform(0.02, 0.04, (1, elements)), np.array([0.02])
    dataclasses.replace(file, uncertainty=Uncertainty(*shape, *examples, *law)).save(path)
    return path


def alloy(seed=0):
    """A rattled triclinic cell, lower triangular as LAMMPS wants it, and thinner than twice the cutoff."""
    atoms = bulk("Cu", a=3.8, cubic=True).repeat((2, 1, 1))
    atoms.symbols[[1, 2, 6]] = "Au"
    atoms.set_cell(atoms.cell + np.array([[0, 0, 0], [0.7, 0.1, 0], [-0.5, 0.3, 0.2]]), scale_atoms=True)
    atoms.rattle(0.1, seed=seed)
    return atoms
