"""Declare and parse the keys `learn.*`, which only `mlip learn` takes. docs/learning.md explains them."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser

from mlip.config.fields import build, number
from mlip.config.overrides import explained_errors, for_hydra
from mlip.config.schema import CalculatorConfig
from mlip.core.errors import UserError

_OPTIONS = "calculator_options"


@dataclass(frozen=True)
class LearnConfig(CalculatorConfig):
    rounds: int = number(5, least=0, most=10_000)
    frames: int = number(20, least=1, most=100_000)
    temperature: float = number(600.0, above=0, most=100_000)
    steps: int = number(500, least=1, most=10**9)
    align_energies: bool | None = None  # unless it is false, labels with another energy zero stop the loop


def split_learn_words(words: Sequence[str]) -> tuple[LearnConfig, list[str]]:
    """Return the config that the words `learn.*` give, and the other words."""
    own = [word for word in words if re.match(r"\+*learn[.=]", word)]
    values: dict[str, Any] = {}
    for word in own:
        _put(values, *_parsed(word))
    if not isinstance(given := values.get("learn", {}), dict):
        raise UserError(f"learn={given} is not possible; allowed: keys below it, such as learn.rounds=3")
    options = given.pop(_OPTIONS, None)
    if not isinstance(options, dict | None):
        raise UserError(f"learn.{_OPTIONS}={options} is not possible; allowed: {{NAME:VALUE,...}}, in quotes")
    config = dataclasses.replace(build(LearnConfig, given, "learn."), calculator_options=options or {})
    for key in (_OPTIONS, "align_energies"):
        if getattr(config, key) and not config.calculator:
            raise UserError(f"learn.{key} needs a calculator; set learn.calculator to its import path")
    return config, [word for word in words if word not in own]


def _parsed(word: str) -> tuple[list[str], Any]:
    """Return the parts of an override's key, and its value."""
    # Hydra's grammar cannot hold every path unquoted. But a dict that it cannot read is a mistake, and not text.
    is_dict = word.partition("=")[2].startswith("{")
    with explained_errors():
        (override,) = OverridesParser.create().parse_overrides([word if is_dict else for_hydra(word)])
    if override.is_sweep_override():
        raise UserError(f"{word} gives several values, and mlip learn runs no sweep; put text with a comma in quotes")
    return override.key_or_group.split("."), override.value()


def _put(values: dict[str, Any], path: Sequence[str], value: Any) -> None:
    name, *below = path
    if not below and not isinstance(value, dict):
        values[name] = value
        return
    if not isinstance(values.get(name), dict):
        values[name] = {}
    for inner_path, item in [(below, value)] if below else [([key], item) for key, item in value.items()]:
        _put(values[name], inner_path, item)
