"""Declare and parse the keys `learn.*`, which only `mlip learn` takes. docs/learning.md explains them."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser

from mlip.config.fields import build, number
from mlip.config.overrides import explained_errors, for_hydra
from mlip.config.schema import CalculatorConfig, seconds_in
from mlip.core.errors import UserError

KINDS = ("bulk", "liquid", "defects", "surfaces", "clusters", "alloys")
_OPTIONS = "calculator_options"
_LISTS = ("temperature", "pressure", "explore")  # which also take a single value
_OF_A_CALCULATOR = (_OPTIONS, "align_energies", "kspacing", "time_limit", "slurm")


@dataclass(frozen=True)
class LearnConfig(CalculatorConfig):
    """The loop fills in `rounds`, `pressure` and `explore` by whether it begins with structures or with a data set."""

    rounds: int | None = number(None, least=0, most=10_000)
    frames: int = number(20, least=1, most=100_000)
    tolerance: float = number(0.05, least=0)  # eV/Å
    temperature: tuple[float, ...] = number((600.0,), above=0, most=100_000)
    pressure: tuple[float, ...] | None = number(None, least=-100, most=100_000)  # GPa
    explore: tuple[str, ...] | None = None
    script: str | None = None
    atoms: int = number(32, least=2, most=10_000)
    steps: int = number(500, least=1, most=10**9)
    kspacing: float | None = number(None, least=0.01)  # 1/Å, with the factor of 2π
    workers: int | None = number(None, least=1, most=10_000)
    time_limit: str | None = None
    slurm: dict[str, Any] | None = None
    align_energies: bool | None = None  # unless it is false, labels with another energy zero stop the loop

    @property
    def temperatures(self) -> tuple[float, float]:
        return self.temperature[0], self.temperature[-1]

    @property
    def pressures(self) -> tuple[float, float]:
        return (self.pressure[0], self.pressure[-1]) if self.pressure else (0.0, 0.0)

    @property
    def seconds(self) -> float | None:
        return seconds_in(self.time_limit, "learn.time_limit")

    def check(self) -> None:
        _ = self.seconds
        for key, ends in {"temperature": self.temperature, "pressure": self.pressure}.items():
            if ends is not None and (len(ends) not in (1, 2) or ends[0] > ends[-1]):
                raise UserError(f"learn.{key}={list(ends)} is not possible; allowed: a number, or [LOW,HIGH]")
        if self.explore is not None and not (self.explore and set(self.explore) <= set(KINDS)):
            raise UserError(f"learn.explore={list(self.explore)} is not possible; allowed: some of {', '.join(KINDS)}")
        for key in _OF_A_CALCULATOR:
            if (getattr(self, key) or (key == "slurm" and self.slurm == {})) and not self.calculator:
                raise UserError(f"learn.{key} needs a calculator; set learn.calculator to its import path")
        if self.kspacing and "kpts" in self.calculator_options:
            raise UserError(f"learn.kspacing and learn.{_OPTIONS}.kpts both give the k-points; drop one")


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
    given |= {key: [given[key]] for key in _LISTS if not isinstance(given.get(key), list | None)}
    if isinstance(given.get("slurm"), bool):
        given["slurm"] = {} if given["slurm"] else None
    config = dataclasses.replace(build(LearnConfig, given, "learn."), calculator_options=options or {})
    config.check()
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
