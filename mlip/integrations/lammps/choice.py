"""What the lines `pair_style mlip` and `pair_coeff` say."""

import contextlib
import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from ase import Atoms
from ase.data import atomic_numbers

from mlip.core.conditions import Conditions, State
from mlip.core.errors import UserError
from mlip.inference.committee import Committee
from mlip.inference.states import is_learned, never_seen
from mlip.integrations.calculator import MLIPCalculator
from mlip.models.file.model_file import ModelFile, read_model

UNUSED = "NULL"  # as the element of a type that `pair_style hybrid` gives to another style
_INFO_KEYS = {"charge": "charge", "spin": "multiplicity"}  # to some models, the key `spin` means 2S


@dataclass(frozen=True)
class Style:
    head: str | None
    info: dict[str, float]  # the charge and the spin, as far as they are given
    counts_from_atoms: bool  # whether a lone atom has the energy zero, and not that of the data

    @classmethod
    def of(cls, words: Sequence[str]) -> "Style":
        given = dict(zip(words[::2], words[1::2], strict=False))
        with contextlib.suppress(ValueError):
            info: dict[str, float] = {key: float(given[word]) for word, key in _INFO_KEYS.items() if word in given}
            from_atoms = given.get("origin") == "atoms"
            if 2 * (len(info) + ("head" in given) + from_atoms) == len(words) and np.isfinite([*info.values()]).all():
                return cls(given.get("head"), info, from_atoms)
        usage = "pair_style mlip [head NAME] [charge Q] [spin M] [origin atoms]"
        raise UserError(f"`pair_style mlip {' '.join(words)}` must be `{usage}`")

    def head_index(self, known: Conditions) -> int:
        return known.head_index(self.head, "`pair_style mlip head NAME`")

    def conditions(self, committee: Committee) -> tuple[int, State]:
        known = committee.conditions
        head = self.head_index(known)
        charge, spin = map(self.info.get, _INFO_KEYS.values())
        if (asked := known.completed(charge, 1.0 if spin == 0 else spin)) is None:
            mend = "choose one with `pair_style mlip charge Q spin M`"
            raise UserError(f"the model has seen the states {known.listed_states}; {mend}")
        # Checked here too, since a model that was trained to ignore these keys would ignore them in `info`.
        if not is_learned(committee.files[0], asked, protons=0, is_lone=False):
            raise never_seen(committee.files[0], "pair_style mlip", asked, "name one of those")
        return head, committee.state_of(Atoms(info=self.info), "pair_style mlip")


@dataclass(frozen=True)
class Choice:
    """Holds what both lines say."""

    style: Style
    file: ModelFile
    number_of_type: np.ndarray  # atomic numbers; zero for a type that the model leaves alone, and for the index 0

    @functools.cached_property
    def lone_energies(self) -> np.ndarray:
        """Return what one more atom of each type adds to the model's energy when it is far from all others, in eV."""
        calculator = MLIPCalculator(self.file, device="cpu", dtype="float64", head=self.style.head)

        def energy(number: int, count: int) -> float:
            positions = np.outer(range(count), [100 * self.file.spec.cutoff, 0, 0])
            return calculator.get_potential_energy(Atoms([number] * count, positions, info=self.style.info))

        # A difference, because a charge or a spin adds a constant to the whole frame.
        return np.array([energy(number, 3) - energy(number, 2) if number else 0.0 for number in self.number_of_type])

    @property
    def origins(self) -> np.ndarray:
        """Return what is taken from the energy of an atom of each type, in eV."""
        return self.lone_energies if self.style.counts_from_atoms else np.zeros(len(self.number_of_type))


def read_coefficients(lammps: Any, style: Style, words: Sequence[str]) -> Choice:
    if (units := lammps.extract_global("units")) != "metal":
        raise UserError(f"the script has `units {units}`; the model works in eV and Å, so use `units metal`")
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
    return Choice(style, read_model(path), np.array([0, *(atomic_numbers.get(symbol, 0) for symbol in symbols)]))
