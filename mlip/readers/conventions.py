"""Find the units, signs and order that the user says labels are in, for all frames or for some.

Each of these settings takes one value, or `{SCOPE:VALUE,...}`. A scope is a file, a folder, a `config_type` or
`FILE@CONFIG_TYPE`. Names may have wildcards, and %-escapes for the letters that an override cannot hold.
"""

import dataclasses
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import quote, unquote

from mlip.config.schema import DataConfig
from mlip.readers.sources import Source
from mlip.readers.units import Convention

DEFAULTS = dataclasses.asdict(Convention())


def convention_of(config: DataConfig, source: Source, config_type: str | None) -> Convention:
    return Convention(**{key: value_for(key, getattr(config, key), source, config_type) for key in DEFAULTS})


def value_for(key: str, setting: Any, source: Source, config_type: str | None) -> Any:
    """Return what the `setting` of `data.KEY` says of a frame. Of several scopes, the most particular counts."""
    if isinstance(setting, dict):
        scopes = [scope for scope in setting if is_in_scope(scope, source.name, config_type)]
        setting = setting[max(scopes, key=lambda one: ("@" in one, "*" not in one, len(one)))] if scopes else None
    elif source.format.has_own_units and key.endswith("_unit"):  # one unit for all files is meant for the others
        setting = None
    if setting is None or source.format.is_output:
        return DEFAULTS[key]
    return tuple(setting) if isinstance(setting, list) else setting


def is_in_scope(scope: str, file: str, config_type: str | None) -> bool:
    of_file, _, of_type = scope.partition("@")
    has_type = config_type is not None and _matches(of_type or scope, config_type)
    in_file = _matches(of_file, file) or file.startswith(unquote(of_file).rstrip("/") + "/")
    return in_file and has_type if of_type else in_file or has_type


def scope_of(names: Iterable[str]) -> str:
    """Return the scope of a file, a folder or a `config_type`, or of a file and a `config_type` together."""
    return "@".join(quote(name, safe="/+", errors="surrogateescape").replace("~", "%7E") for name in names)


def _matches(pattern: str, name: str) -> bool:
    return unquote(pattern, errors="surrogateescape") == name or fnmatchcase(name, pattern)
