"""Tell a file's label keys, and the spellings of its weights, from its other keys."""

import functools

from mlip.core.keys import forms_of_key
from mlip.core.quantities import FORMS


@functools.lru_cache(maxsize=1024)
def is_label_key(key: str) -> bool:
    """Return whether a key of a frame's info names a label. There, `charge` is the total and so no label."""
    return any(
        one.is_label and not (one.is_optional and one.per_atom) for one in map(FORMS.__getitem__, forms_of_key(key))
    )


@functools.lru_cache(maxsize=256)
def spelling_of(name: str, keys: tuple[str, ...]) -> str | None:
    """Return the key that spells `name` in any letter case. A weight may lack MACE's `config_`, as GPUMD's does."""
    if name in keys:
        return name
    spellings = (name, name.removeprefix("config_")) if name.endswith("weight") else (name,)
    return next((key for spelling in spellings for key in keys if key.lower() == spelling), None)
