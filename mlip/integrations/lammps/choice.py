"""Read what the lines `pair_style mlip` and `pair_coeff` say."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from ase import Atoms
from ase.data import atomic_numbers

from mlip.core.conditions import State
from mlip.core.errors import UserError
from mlip.graph.batch import build_batch
from mlip.inference.engine import Engine, System
from mlip.inference.select import select_engine
from mlip.inference.states import StateReader

UNUSED = "NULL"  # as the element of a type that `pair_style hybrid` gives to another style
UNIT_VOLUME = 1.0  # Å³. With it, an engine's stress is the virial that LAMMPS wants, also of a box that has no volume

Opener = Callable[..., Engine]  # `select_engine`, with the command's device and dtype


@dataclass(frozen=True)
class Style:
    head: str | None
    charge: float | None
    spin: float | None
    counts_from_atoms: bool  # whether a lone atom has the energy zero, and not that of the data

    @classmethod
    def of(cls, words: Sequence[str]) -> "Style":
        given = dict(zip(words[::2], words[1::2], strict=False))
        with contextlib.suppress(ValueError):
            numbers = {word: float(given[word]) for word in ("charge", "spin") if word in given}
            from_atoms = given.get("origin") == "atoms"
            understood = len(numbers) + ("head" in given) + from_atoms
            if 2 * understood == len(words) and np.isfinite([*numbers.values()]).all():
                return cls(given.get("head"), numbers.get("charge"), numbers.get("spin"), from_atoms)
        usage = "pair_style mlip [head NAME] [charge Q] [spin M] [origin atoms]"
        raise UserError(f"`pair_style mlip {' '.join(words)}` must be `{usage}`")


@dataclass(frozen=True)
class Choice:
    """Holds what both lines say."""

    style: Style
    engine: Engine
    number_of_type: np.ndarray  # atomic numbers; zero for a type that the model leaves alone, and for the index 0

    @functools.cached_property
    def elements(self) -> tuple[int, ...]:
        return tuple(sorted(set(self.number_of_type.tolist()) - {0}))

    @functools.cached_property
    def head_and_state(self) -> tuple[int, State]:
        """Return those that `pair_style` names, and refuse any that the model cannot answer for."""
        capabilities, style = self.engine.capabilities, self.style
        head = capabilities.conditions.head_index(style.head, "`pair_style mlip head NAME`")
        return head, StateReader(capabilities).of_setting(style.charge, style.spin, "pair_style mlip")

    @functools.cached_property
    def lone_energies(self) -> np.ndarray:
        """Return what one more atom of each type adds to the model's energy when it is far from all others, in eV."""
        capabilities, (head, state) = self.engine.capabilities, self.head_and_state
        exact, cutoff = select_engine(capabilities.files or self.engine, "cpu", "float64"), capabilities.reach.cutoff

        def energy(number: int, count: int) -> float:
            batch = build_batch([Atoms([number] * count, np.outer(range(count), [100 * cutoff, 0, 0]))], cutoff)
            return exact.compute(System(capabilities.conditioned(batch, head, [state])), {"energy"})["energy"][0]

        # A difference, because a charge or a spin adds a constant to the whole frame.
        return np.array([energy(number, 3) - energy(number, 2) if number else 0.0 for number in self.number_of_type])

    @property
    def origins(self) -> np.ndarray:
        """Return what is taken from the energy of an atom of each type, in eV."""
        return self.lone_energies if self.style.counts_from_atoms else np.zeros(len(self.number_of_type))


def read_coefficients(lammps: Any, style: Style, words: Sequence[str], open_engine: Opener) -> Choice:
    if lammps.extract_setting("dimension") != 3 or not lammps.extract_setting("box_exist"):
        raise UserError("pair_coeff must come after read_data or create_box, with `dimension 3`")
    types = lammps.extract_setting("ntypes")
    path, symbols = " ".join(words[2:-types]), words[-types:]  # LAMMPS parts a variable's value at its spaces
    is_one_path = len(words) == 3 + types or os.path.exists(os.path.expanduser(path))
    if list(words[:2]) != ["*", "*"] or not is_one_path or not {*symbols} - {UNUSED} <= atomic_numbers.keys():
        raise UserError(
            f"`pair_coeff {' '.join(words)}` must be `pair_coeff * * MODEL` and then a chemical symbol "
            f"for each of the {types} atom type(s), in the order of the types"
        )
    if set(symbols) == {UNUSED}:
        raise UserError(f"`pair_coeff {' '.join(words)}` gives the model no atom type")
    choice = Choice(style, open_engine(path), np.array([0, *(atomic_numbers.get(symbol, 0) for symbol in symbols)]))
    choice.engine.capabilities.check_elements(choice.elements, "pair_coeff")
    _ = choice.head_and_state  # a refusal names this line, and not a later one
    return choice
