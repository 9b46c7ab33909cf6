"""What the lines `pair_style mlip` and `pair_coeff` say."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from ase import Atoms
from ase.data import atomic_numbers

from mlip.conditions import Conditions, State
from mlip.errors import UserError
from mlip.interfaces.committee import Committee
from mlip.models.file import ModelFile, read_model

UNUSED = "NULL"  # as the element of a type that `pair_style hybrid` gives to another style


@dataclass(frozen=True)
class Style:
    head: str | None
    info: dict[str, float]  # the charge and the spin, as far as they are given

    @classmethod
    def of(cls, words: Sequence[str]) -> "Style":
        given = dict(zip(words[::2], words[1::2], strict=False))
        with contextlib.suppress(ValueError):
            info: dict[str, float] = {name: float(given[name]) for name in ("charge", "spin") if name in given}
            if 2 * (len(info) + ("head" in given)) == len(words) and np.isfinite([*info.values()]).all():
                return cls(given.get("head"), info)
        raise UserError(
            f"`pair_style mlip {' '.join(words)}` must be `pair_style mlip [head NAME] [charge Q] [spin M]`"
        )

    def head_index(self, known: Conditions) -> int:
        return known.head_index(self.head, "`pair_style mlip head NAME`")

    def conditions(self, committee: Committee) -> tuple[int, State]:
        known = committee.conditions
        head = self.head_index(known)
        if known.completed(self.info.get("charge"), self.info.get("spin")) is None:
            mend = "choose one with `pair_style mlip charge Q spin M`"
            raise UserError(f"the model has seen the states {known.listed_states}; {mend}")
        return head, committee.state_of(Atoms(info=self.info), "pair_style mlip")


def read_coefficients(lammps: Any, words: Sequence[str]) -> tuple[ModelFile, np.ndarray]:
    """The model, and the atomic number of each type: zero for one that it leaves alone, and for the index 0."""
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
    return read_model(path), np.array([0, *(atomic_numbers.get(symbol, 0) for symbol in symbols)])
