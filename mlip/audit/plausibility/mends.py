"""Find the shortest overrides that give each group of frames the settings that it needs."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from mlip.audit.plausibility.groups import Group
from mlip.config.schema import DataConfig
from mlip.readers.conventions import DEFAULTS, scope_of, value_for
from mlip.readers.sources import Source

MOST_SCOPES = 100  # the limit for one override
Wanted = Sequence[tuple[Source, str | None, Any]]  # a file, a config_type, and the value that their frames need

# These are the ways of naming frames by their file and their config_type. The first of the shortest is taken.
_NAMINGS: list[Callable[[str, str | None], list[str]]] = [
    lambda file, kind: [file],
    lambda file, kind: [kind or file],
    lambda file, kind: ["".join(file.partition("/")[:2])],
    lambda file, kind: [file, kind] if kind else [file],
]


def mended(
    config: DataConfig, sources: Sequence[Source], needs: Iterable[tuple[Group, Mapping[str, Any]]]
) -> DataConfig:
    """Return the config with settings that give each group what it needs. Other groups may get any value."""
    wanted: dict[str, list] = {key: [] for key in DEFAULTS}
    for group, values in needs:
        for key, value in values.items():
            wanted[key] += [(sources[index], kind, value) for index, kind in group.parts]
    return with_wanted(config, wanted)


def with_wanted(config: DataConfig, wanted: Mapping[str, Wanted]) -> DataConfig:
    """Return the config with the shortest change of each key that gives what is `wanted` of it."""
    return dataclasses.replace(config, **{key: setting_for(key, getattr(config, key), wanted[key]) for key in wanted})


def setting_for(key: str, setting: Any, wanted: Wanted) -> Any:
    """Return the shortest change of the `setting` that gives what is `wanted`, or the setting if there is none."""
    if not (wrong := _missed(key, setting, wanted)):
        return setting
    kept = setting if isinstance(setting, dict) else {} if setting is None else {"*": setting}
    scoped = [{scope_of(naming(one.name, kind)): value for one, kind, value in wrong} for naming in _NAMINGS]
    candidates = [wrong[0][2], *(kept | one for one in sorted(scoped, key=len) if len(one) <= MOST_SCOPES)]
    candidates.append(kept | {"*": wrong[0][2]})
    return next((one for one in candidates if not _missed(key, one, wanted)), setting)


def _missed(key: str, setting: Any, wanted: Wanted) -> Wanted:
    return [(source, kind, value) for source, kind, value in wanted if value_for(key, setting, source, kind) != value]


def overrides_between(old: DataConfig, new: DataConfig) -> tuple[str, ...]:
    return tuple(f"data.{key}={_text(getattr(new, key))}" for key in DEFAULTS if getattr(new, key) != getattr(old, key))


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{scope}:{_text(item)}" for scope, item in value.items()) + "}"
    if isinstance(value, tuple | list):
        return f"[{','.join(value)}]"
    return "null" if value is None else str(value)
