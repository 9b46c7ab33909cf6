"""Find the keys under which files and structures give a quantity, and read the numbers that they hold."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from mlip.core.conditions import DIGITS
from mlip.core.errors import UserError
from mlip.core.quantities import CHARGE, QUANTITIES, SPIN

# Words that mark a key as a reference label. A model's name (MACE_energy) or a part (kinetic_energy) is not one.
_MARK = "ref|reference|dft|qm|true|target|total|tot|potential|pbe|pbe0|pbesol|lda|scan|r2scan|hse|b3lyp|ccsd|ccsdt|mp2"
_MARK += "|vasp|castep|aims|cp2k|qe|orca|gpaw|xtb|info"
_KEYS = {form.name: form.keys for quantity in QUANTITIES.values() for form in quantity.forms}
_CANDIDATE = {form: re.compile(rf"(?:(?:{_MARK})[_-]?)?(?:{keys})(?:[_-](?:{_MARK}))?") for form, keys in _KEYS.items()}


def forms_of_key(key: str) -> list[str]:
    return [form for form, pattern in _CANDIDATE.items() if pattern.fullmatch(key.lower())]


@functools.lru_cache(maxsize=256)
def candidates(form: str, named: str | None, keys: tuple[str, ...]) -> list[str]:
    """Return the keys that may hold a form of a quantity. If one is `named`, no other does."""
    return [key for key in keys if (key == named if named else _CANDIDATE[form].fullmatch(key.lower()))]


def read_state(info: Mapping[str, Any]) -> tuple[float | None, float | None]:
    """Return the total charge and the multiplicity in the `info` of an `Atoms`, under any of their usual keys."""
    keys, state = tuple(key for key in info if isinstance(key, str)), []
    for quantity in (CHARGE, SPIN):
        given = [(form, key) for form in quantity.forms for key in candidates(form.name, None, keys)]
        found = {(f.name, key): as_scalar(key, info[key]) + f.offset for f, key in given if not is_blank(info[key])}
        if not np.isfinite(values := list(found.values())).all() or (found and np.ptp(values) > quantity.agreement[0]):
            stated = ", ".join(f"{key}={info[key]}" for _, key in found)
            raise UserError(f"the {quantity.noun} must be one finite number, but info has {stated}")
        state.append(round(values[0], DIGITS) + 0.0 if found else None)
    return state[0], state[1]


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in ("", "none", "null"))


def as_numbers(key: str, value: Any, sizes: tuple[int, ...], wanted: str) -> np.ndarray:
    """Return the value as a flat array of one of these `sizes`. `wanted` says that in words, for a refusal."""
    array = np.asarray(value)
    if array.dtype.kind not in "iuf" or array.size not in sizes:
        raise UserError(f"{key} must be {wanted}, but it is {str(value)[:60]!r}")
    return array.astype(float).ravel()


def as_scalar(key: str, value: Any) -> float:
    return value if type(value) is float else float(as_numbers(key, value, (1,), "one number")[0])
