"""Tell which of a file's keys stand for which quantity."""

import functools
import re

from mlip.core.quantities import FORMS, QUANTITIES

# These words mark a key as a reference label. A model's name (MACE_energy) or a part (kinetic_energy) does not.
_MARK = "ref|reference|dft|qm|true|target|total|tot|potential|pbe|pbe0|pbesol|lda|scan|r2scan|hse|b3lyp|ccsd|ccsdt|mp2"
_MARK += "|vasp|castep|aims|cp2k|qe|orca|gpaw|xtb|info"
_KEYS = {form.name: form.keys for quantity in QUANTITIES.values() for form in quantity.forms}
_CANDIDATE = {form: re.compile(rf"(?:(?:{_MARK})[_-]?)?(?:{keys})(?:[_-](?:{_MARK}))?") for form, keys in _KEYS.items()}


def forms_of_key(key: str) -> list[str]:
    return [form for form, pattern in _CANDIDATE.items() if pattern.fullmatch(key.lower())]


@functools.lru_cache(maxsize=1024)
def is_label_key(key: str) -> bool:
    """Return whether a key of a frame's info names a label. There, `charge` is the total and so no label."""
    return any(
        one.is_label and not (one.is_optional and one.per_atom) for one in map(FORMS.__getitem__, forms_of_key(key))
    )


@functools.lru_cache(maxsize=256)
def candidates(form: str, named: str | None, keys: tuple[str, ...]) -> list[str]:
    """Return the keys that may hold a form of a quantity. If one is `named`, no other does."""
    return [key for key in keys if (key == named if named else _CANDIDATE[form].fullmatch(key.lower()))]


@functools.lru_cache(maxsize=256)
def spelling_of(name: str, keys: tuple[str, ...]) -> str | None:
    """Return the key that spells `name` in any letter case. A weight may lack MACE's `config_`, as GPUMD's does."""
    if name in keys:
        return name
    spellings = (name, name.removeprefix("config_")) if name.endswith("weight") else (name,)
    return next((key for spelling in spellings for key in keys if key.lower() == spelling), None)
