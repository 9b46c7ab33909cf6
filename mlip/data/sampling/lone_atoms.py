"""Collect the lone atoms whose energies are known, from frames and from `data.lone_atom_energies`."""

from ase.data import atomic_numbers

from mlip.config.schema import DataConfig
from mlip.core.conditions import Conditions, LoneAtom, State
from mlip.core.errors import UserError
from mlip.data.frames import Frames
from mlip.readers.units import ENERGY_UNITS

KEY = "data.lone_atom_energies"


def lone_atoms(isolated: Frames, config: DataConfig, units: list[str], conditions: Conditions) -> list[LoneAtom]:
    """Return one for each head, element and state: the setting's, or else the lowest frame. `units` are the files'."""
    lone = isolated.select(isolated.has("energy") & (isolated.column("head") < conditions.head_count))
    columns = lone.column("head"), lone.composition().indices, *map(lone.column, ("charge", "spin", "energy"))
    atoms = sorted(map(LoneAtom._make, zip(*(column.tolist() for column in columns), strict=True)), reverse=True)
    given = _given(config, units, conditions) if config.lone_atom_energies else []
    replaced = {atom[:3] for atom in given}
    return sorted({atom[:-1]: atom for atom in [*(one for one in atoms if one[:3] not in replaced), *given]}.values())


def _given(config: DataConfig, units: list[str], conditions: Conditions) -> list[LoneAtom]:
    energies = config.lone_atom_energies or {}
    if unknown := [symbol for symbol in energies if not atomic_numbers.get(symbol)]:
        raise UserError(f"{KEY}: {unknown[0]} is not an element; write symbols as in {{H:-13.6,Mo:-4.6}}")
    if len(units) > 1:
        raise UserError(f"{KEY} is in the data's unit, but that has {' and '.join(units)}; add lone atoms as frames")
    head = conditions.head_index(config.head if conditions.head_count > 1 else None, f"data.head=NAME, for {KEY}")
    states = conditions.states if len(conditions.states) == 1 else [one for one in conditions.states if not one.charge]
    return [
        LoneAtom(head, atomic_numbers[symbol], *state, energy * ENERGY_UNITS[units[0]])
        for symbol, energy in energies.items()
        for state in states or [State()]
    ]
