"""Turn a command's words into the values that they give, by Hydra's grammar of overrides.

Hydra composes no defaults here. Every key starts as UNSAID, so that what a command leaves unsaid can still come from
a stopped run's record, or from the model that it starts from, before it comes from the schema.
"""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mlip.config.fields import checked, field_names
from mlip.config.schema import PLUGGABLE, SECTIONS, Config, build_config, dotted
from mlip.core.errors import UserError
from mlip.core.version import PACKAGE_FOLDER

UNSAID = "(default)"
_PATHS = ("run_dir", "init_from", "replay", "data.cache_dir")
_KEYS: dict[str, Any] = dict.fromkeys(field_names(Config), UNSAID)
_KEYS |= {name: dict.fromkeys(field_names(schema), UNSAID) for name, schema in SECTIONS.items()}
_KEYS["model"]["max_l"] = UNSAID  # commands may set it to null for any architecture
ConfigStore.instance().store("mlip_keys", _KEYS)


@dataclass(frozen=True)
class Request:
    """A request holds what one command says, without any default."""

    values: Mapping[str, Any] = field(default_factory=dict)  # by dotted key
    typed: frozenset[str] = frozenset()  # the keys that its words set; the others come from a preset
    preset: str | None = None  # the shipped experiment that it names, if any
    words: tuple[str, ...] = ()

    def with_values(self, values: Mapping[str, Any]) -> "Request":
        return dataclasses.replace(self, values={**self.values, **values})

    def with_path(self, path: str | None) -> "Request":
        """Return the request with an absolute `data.path`, from `path` as --datadir gives it or else from that key."""
        if path == "":
            raise UserError("the path of the data (--datadir) is empty; give a folder or a file")
        path = path or self.values.get("data.path")
        return self.with_values({"data.path": os.path.abspath(os.path.expanduser(path))}) if path else self

    @property
    def preset_keys(self) -> set[str]:
        """Return the keys whose values come from the shipped preset."""
        preset = yaml.safe_load(shipped(f"conf/experiment/{self.preset}.yaml").read_bytes()) if self.preset else {}
        return dotted(preset).keys() - self.typed


def shipped(name: str) -> Path:
    """Return a path under conf/ or data/, which are inside an installed package and beside it in a checkout."""
    installed = PACKAGE_FOLDER / "_shipped"
    return (installed if installed.is_dir() else PACKAGE_FOLDER.parent) / name


def compose(words: Sequence[str]) -> Request:
    """Return what these overrides say. Hydra's public `compose` needs its global instance, which the caller may use."""
    for word in words:
        if not isinstance(word, str) or word.startswith("-"):
            raise UserError(f"cannot use {word!r} here; an override is text of the form KEY=VALUE")
    setup_globals()  # resolvers such as ${now:%H}
    loader = ConfigLoaderImpl(create_config_search_path(str(shipped("conf"))))
    with explained_errors():
        composed = loader.load_configuration("config", [for_hydra(word) for word in words], RunMode.RUN, False)
        return read_request(composed, composed.hydra)


def compose_data(words: Sequence[str]) -> Request:
    """Return what these overrides say, refusing any that is not `data.KEY=VALUE`."""
    for word in words:
        if not re.match(r"\+*data[.=]", str(word)):
            raise UserError(f"cannot use {word!r} here; this command takes data.KEY=VALUE")
    return compose(words) if words else Request()


def for_hydra(word: str) -> str:
    """Rewrite an override for Hydra, which knows nothing of plugins, and whose bare values cannot hold every path."""
    key, _, value = word.partition("=")
    if key in PLUGGABLE and not value.startswith("{"):
        names = set(value.split(",")) - set(PLUGGABLE[key].built_in)
        if key == "loss" or any(name in PLUGGABLE[key].names() for name in names):
            return f"{key}.name={value}"
    section, _, name = key.partition(".")
    is_option = key.startswith("teacher.calculator_options.")
    if is_option or (section in PLUGGABLE and name and name not in _KEYS[section]):
        key = f"++{key}"
    is_text = value not in ("", "null") and not set(value) & set(",'\"") and not value.endswith("\\")
    if is_text and (key in _PATHS or not _parses(word)):
        return f"{key}='{value}'"
    return f"{key}={value}" if "=" in word else word


def read_request(composed: DictConfig, hydra: Any, datadir: str | None = None) -> Request:
    """Return the request that Hydra composed, with each value checked as far as that needs no torch."""
    said = {key: value for key, value in _values(composed, resolve=False).items() if value != UNSAID}
    if any("${" in str(value) for value in said.values()):  # as in run_dir=runs/${model.width}
        names = {key: OmegaConf.select(composed, key) for key in said if key.endswith(".name")}
        defaults = dotted(build_config({key: _checked(key, name) for key, name in names.items()}))
        for key in defaults.keys() - said.keys():
            OmegaConf.update(composed, key, defaults[key], force_add=True)
        if datadir:
            composed.data.path = datadir.replace("${", r"\${")
    values = {key: _checked(key, value) for key, value in _values(composed, resolve=True).items() if key in said}
    for key in ("data.path", "model.max_l"):  # to leave these empty is not to say them
        if key in values and values[key] in ("", None):
            del values[key]

    words, typed = tuple(hydra.overrides.task), set[str]()
    for override in OverridesParser.create().parse_overrides(list(words)):
        key, value = override.key_or_group, override.value()
        typed.update(dotted({key: value}) if key not in SECTIONS or isinstance(value, dict) else [f"{key}.name"])
    preset = hydra.runtime.choices.get("experiment")
    is_shipped = shipped(f"conf/experiment/{preset}.yaml").exists()
    return Request(values, frozenset(typed), preset if is_shipped else None, words)


@contextlib.contextmanager
def explained_errors() -> Iterator[None]:
    """Turn Hydra's and OmegaConf's errors into ones that name the key and what it allows."""
    try:
        yield
    except MissingConfigException as error:
        group, _, option = (error.missing_cfg_file or "").rpartition("/")
        if not error.options:
            raise UserError(str(error).splitlines()[0]) from error
        options = sorted({*error.options, *(PLUGGABLE[group].names() if group in PLUGGABLE else ())})
        raise UserError(f"{group}={option} is not possible; allowed: {', '.join(options)}") from error
    except UserError:
        raise
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
        if named := re.search(r"Could not override '([^']+)'", str(error)):
            _checked(named[1], None)  # names the keys that there are
        raise UserError(f"cannot read the settings: {error}") from error


def _checked(key: str, value: Any) -> Any:
    section, _, name = key.partition(".")
    if section not in SECTIONS:
        return checked(Config, key, value)
    if not name:
        raise UserError(f"{key}={value} is not possible; allowed: keys below it, such as {key}.KEY=VALUE")
    if section in PLUGGABLE and name not in field_names(SECTIONS[section]):
        return value  # perhaps a key of the architecture or the loss, which may not be known yet
    return checked(SECTIONS[section], name, value, f"{section}.")


def _values(composed: DictConfig, resolve: bool) -> dict[str, Any]:
    own = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
    return dotted(cast(dict[str, Any], OmegaConf.to_container(own, resolve=resolve, throw_on_missing=True)))


def _parses(word: str) -> bool:
    try:
        OverridesParser.create().parse_overrides([word])
    except HydraException:
        return False
    return True
