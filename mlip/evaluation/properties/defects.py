"""Compute the energies of vacancies and of surfaces."""

from collections.abc import Iterator, Sequence

import numpy as np
from ase import Atoms
from ase.calculators.calculator import BaseCalculator

from mlip.evaluation.properties.crystal import Crystal
from mlip.evaluation.properties.matching import Match, slab_normal
from mlip.evaluation.properties.probe import nudged, relaxed
from mlip.evaluation.properties.samples import Sample, Value
from mlip.evaluation.properties.shapes import J_PER_M2, has_vacuum, surface_area

WIDTH = 10.0  # Å, the least width of the cell around a vacancy
THICKNESS, VACUUM = 12.0, 10.0  # Å; the vacuum is on each side
FMAX = 0.01  # eV/Å
CUBIC = 195  # the first cubic space group
MOVING = 0.1  # eV/Å: a frame with a larger force is called not relaxed

Miller = tuple[int, int, int]


def vacancy_energy(crystal: Crystal, calculator: BaseCalculator, width: float = WIDTH) -> float:
    """Return the vacancy's energy in eV, with the atoms relaxed in a fixed cell, on each element's cheapest site.

    In a compound it is the mean over the elements by their shares, which alone needs no chemical potentials.
    """
    primitive, whole, remainders = crystal.primitive, crystal.supercell(width), dict[int, float]()
    for site in crystal.sites:
        damaged, element = nudged(whole), primitive.numbers[site]
        del damaged[site]
        energy = relaxed(damaged, calculator, FMAX).get_potential_energy()
        remainders[element] = min(energy, remainders.get(element, np.inf))
    mean = np.mean([remainders[element] for element in primitive.numbers])
    return float(mean - (len(whole) - 1) * energy_per_atom(primitive, calculator))


def vacancy_value(crystal: Crystal, matches: Sequence[Match], calculator: BaseCalculator) -> Value:
    """Return the model's vacancy energy and, for an element, the data's from its lowest frame with one vacancy."""
    model, bulk = vacancy_energy(crystal, calculator), lowest_bulk(matches)
    damaged = [match.sample for match in matches if match.vacancies and match.sample.energy is not None]
    if not (bulk and damaged) or len(set(crystal.primitive.numbers)) > 1:
        return Value("vacancy", "eV", model)
    lowest = min(damaged, key=lambda sample: _excess(sample, bulk))
    as_data = _predicted_excess(lowest, bulk, calculator)
    return Value("vacancy", "eV", model, _excess(lowest, bulk), as_data, _source(lowest, bulk))


def surface_energy(crystal: Crystal, miller: Miller, calculator: BaseCalculator, thickness: float = THICKNESS) -> float:
    """Return the mean energy of the two faces of the cheapest cut, in J/m². Atoms relax, but do not reconstruct."""
    cheapest = min(_slabs(crystal, miller, thickness), key=calculator.get_potential_energy)
    slab = relaxed(cheapest, calculator, FMAX)
    excess = slab.get_potential_energy() - len(slab) * energy_per_atom(crystal.primitive, calculator)
    return float(excess / (2 * surface_area(slab)) / J_PER_M2)


def surface_values(
    crystal: Crystal, matches: Sequence[Match], samples: Sequence[Sample], calculator: BaseCalculator
) -> Iterator[Value]:
    """Yield the energies of three low-index faces, each beside that of the data's lowest slab with that face."""
    bulk, formula = lowest_bulk(matches), crystal.primitive.get_chemical_formula(empirical=True)
    slabs = [sample for sample in samples if sample.energy is not None and has_vacuum(sample.atoms).sum() == 1]
    slabs = [slab for slab in slabs if slab.atoms.get_chemical_formula(empirical=True) == formula]
    oriented = [(slab, normal) for slab in slabs if (normal := slab_normal(crystal, slab.atoms)) is not None]
    faces = [(1, 0, 0), (1, 1, 0), (1, 1, 1)] if crystal.number >= CUBIC else [(0, 0, 1), (1, 0, 0), (1, 1, 0)]
    for miller in faces:
        name, model = "({}{}{})".format(*miller), surface_energy(crystal, miller, calculator)
        direction = miller @ crystal.conventional.cell.reciprocal()
        family = crystal.rotations @ direction / np.linalg.norm(direction)
        alike = [slab for slab, normal in oriented if np.abs(family @ normal).max() > 1 - 1e-6]
        if bulk and alike:
            lowest = min(alike, key=lambda slab: _excess(slab, bulk) / surface_area(slab.atoms))
            scale = 2 * surface_area(lowest.atoms) * J_PER_M2
            data, as_data = _excess(lowest, bulk) / scale, _predicted_excess(lowest, bulk, calculator) / scale
            yield Value(name, "J/m²", model, data, as_data, _source(lowest, bulk))
        else:
            yield Value(name, "J/m²", model)


def _slabs(crystal: Crystal, miller: Miller, thickness: float) -> Iterator[Atoms]:
    """Yield a slab for each gap between the crystal's planes of atoms. All have the crystal's composition."""
    from ase.build import surface  # slow to import

    cell, indices = crystal.conventional, np.array(miller)
    layers = int(np.ceil(thickness * np.linalg.norm(indices @ cell.cell.reciprocal())))
    planes = np.unique((cell.get_scaled_positions() @ indices).round(4) % 1)
    for cut in planes + np.diff(planes, append=planes[0] + 1) / 2:
        shifted = cell.copy()
        shifted.translate(-cut * indices / (indices @ indices) @ cell.cell)
        yield surface(shifted, miller, layers, vacuum=VACUUM, periodic=True)


def lowest_bulk(matches: Sequence[Match]) -> Sample | None:
    whole = [match.sample for match in matches if not match.vacancies and match.sample.energy is not None]
    return min(whole, key=_label_per_atom, default=None)


def _label_per_atom(sample: Sample) -> float:
    assert sample.energy is not None
    return sample.energy / len(sample.atoms)


def energy_per_atom(atoms: Atoms, calculator: BaseCalculator) -> float:
    return calculator.get_potential_energy(atoms) / len(atoms)


def _excess(sample: Sample, bulk: Sample) -> float:
    """Return the frame's energy above as many atoms of the bulk, in eV."""
    return len(sample.atoms) * (_label_per_atom(sample) - _label_per_atom(bulk))


def _predicted_excess(sample: Sample, bulk: Sample, calculator: BaseCalculator) -> float:
    return len(sample.atoms) * (energy_per_atom(sample.atoms, calculator) - energy_per_atom(bulk.atoms, calculator))


def _source(*samples: Sample) -> str:
    moving = [one.origin for one in samples if one.forces is not None and np.abs(one.forces).max() > MOVING]
    return " against ".join(f"{one.origin} (not relaxed)" if one.origin in moving else one.origin for one in samples)
