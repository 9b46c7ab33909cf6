"""Refuse a script that LAMMPS would run without complaint, and to a wrong result.

These are for a model that runs in torch, or under `fix external`. The native engine's are in checks.h.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from ase import units
from ase.data import atomic_masses, chemical_symbols

from mlip.core.errors import UserError
from mlip.integrations.lammps.choice import Choice

LARGEST_EXPONENT = 700  # e to a higher power is infinite in double precision


def check_masses(lammps: Any, choice: Choice) -> None:
    """Refuse a type that has the mass of another element on the `pair_coeff` line."""
    if lammps.extract_setting("rmass_flag"):  # each atom has its own mass, and those of the types may be unset
        return
    (types,) = choice.number_of_type.nonzero()
    numbers, masses = choice.number_of_type[types], np.array(lammps.extract_atom("mass")[: types.max() + 1])[types]
    fits = np.isclose(masses[:, None], atomic_masses[numbers], rtol=1e-3, atol=0.002)  # [whose mass, whose element]
    is_right = fits.diagonal()
    for wrong, other in np.argwhere(fits & ~is_right[:, None]):
        mass, own_mass = masses[wrong], atomic_masses[numbers[wrong]]
        # A round number, or an isotope such as ¹⁴C beside nitrogen, fits by chance if the other element has its own.
        is_isotope = abs(mass - round(mass)) < 0.1 and abs(mass / own_mass - 1) < 0.2
        if is_right[numbers == numbers[other]].any() and (mass.is_integer() or is_isotope):
            continue
        named, weighed = chemical_symbols[numbers[wrong]], chemical_symbols[numbers[other]]
        raise UserError(
            f"pair_coeff names the atom type {types[wrong]} {named}, but its mass of {mass:g} is that of {weighed}; "
            f"list the elements in the order of the types, or set `mass {types[wrong]} {own_mass:g}`"
        )


def check_heat_flux(choice: Choice, commands: Sequence[Sequence[str]]) -> None:
    """Refuse a heat flux that is not exact. Each of the `commands` has the words from a compute's or fix's ID on."""
    reach = choice.engine.capabilities.reach
    for name, group, style, *_ in commands:
        if style == "heat/flux" and (reach.depth > 1 or reach.needs_whole_frames):
            raise UserError(
                f"`compute {name} {group} heat/flux` would be wrong, since in torch it needs a model of one layer and "
                "no electrostatics; run a Tesseral model without that term, with `--device cpu` and in float32"
            )


def check_insertions(choice: Choice, words: Sequence[str], unit: float = 1) -> None:
    """Refuse a `fix gcmc` or `fix widom` that a lone atom's or molecule's energy would spoil. `unit` is one eV."""
    is_gcmc = words[2] == "gcmc"
    if is_gcmc and int(words[4]) == 0:  # it only moves atoms
        return
    kind, _, temperature, *rest = words[6 if is_gcmc else 5 :]
    thermal = unit * units.kB * float(temperature)
    if "mol" in rest:
        is_offset = "intra_energy" not in rest
        exponent = float(rest[0]) / thermal if is_gcmc else 0
        hint = "add `intra_energy E`, with the model's energy of one lone molecule"
    else:
        lone_energies = (choice.lone_energies - choice.origins) * unit
        energy = lone_energies[int(kind)] if kind.isdigit() else max(lone_energies, key=abs)  # or else a type label
        is_offset = abs(energy) > 0.01 * thermal
        exponent = (float(rest[0]) if is_gcmc else energy) / thermal
        hint = f"add `origin atoms` to `pair_style mlip`, which moves a lone atom from {energy:.4f} to zero"
    command = f"fix {' '.join(words[:3])}"
    if is_offset and "pressure" in rest:
        raise UserError(f"`{command}` with `pressure` assumes that the gas has no energy of its own; {hint}")
    if is_offset and abs(exponent) > LARGEST_EXPONENT:
        cause = f"needs exp({exponent:.0f}), which is out of the range of LAMMPS's numbers"
        raise UserError(f"`{command}` {cause}; {hint}, and count the chemical potential from there")
