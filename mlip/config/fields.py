"""Declare dataclass fields that carry their allowed values, and build such a dataclass from untyped values."""

import dataclasses
import difflib
import math
import operator
import typing
from collections.abc import Collection, Mapping
from types import NoneType, UnionType
from typing import Any, TypeVar

from omegaconf import BooleanNode, FloatNode, IntegerNode, StringNode

from mlip.core.errors import UserError

T = TypeVar("T")

_CONVERTERS: dict[type, Any] = {bool: BooleanNode, int: IntegerNode, float: FloatNode, str: StringNode}
_WORDS: dict[Any, str] = {bool: "true, false", int: "a whole number", float: "a number", str: "text", Any: "anything"}
_COMPARISONS = {"of at least": operator.ge, "above": operator.gt, "below": operator.lt, "at most": operator.le}
_SHOWN = 100  # characters of a value in a message

REQUIRED: Any = dataclasses.MISSING  # as the default of a `number` that has none


def one_of(default: Any, *choices: str | int) -> Any:
    """Return a field that takes one of `choices`, in any letter case."""
    return dataclasses.field(default=default, metadata={"choices": choices})


def order_of(default: Any, *items: str) -> Any:
    """Return a field that takes a list of all `items`, in any order."""
    return dataclasses.field(default=default, metadata={"items": items})


def number(
    default: Any,
    *,
    least: float | None = None,
    above: float | None = None,
    below: float = math.inf,
    most: float | None = None,
) -> Any:
    """Return a field for a finite number with `least <= value <= most` and `above < value < below`, where given.

    In a field that is a tuple or a dict, that holds for each item.
    """
    bounds = {"of at least": least, "above": above, "below": below, "at most": most}
    given = {words: bound for words, bound in bounds.items() if bound not in (None, math.inf)}
    return dataclasses.field(default=default, metadata={"range": given})


def field_names(schema: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(schema)]


def build(schema: type[T], values: Mapping[str, Any], prefix: str = "", required: Collection[str] = ()) -> T:
    """Return a `schema` with these values, converted and checked. `prefix` goes before a key in a message."""
    if missing := [name for name in required if name not in values]:
        raise UserError(f"{prefix}{missing[0]} is missing")
    return schema(**{name: checked(schema, name, value, prefix) for name, value in values.items()})


def checked(schema: Any, name: str, value: Any, prefix: str = "") -> Any:
    """Return the value in the type of its field, and a choice in its standard spelling. Refuse what is not allowed."""
    if name not in (names := field_names(schema)):
        guess = "".join(f" (did you mean {prefix}{close}?)" for close in difflib.get_close_matches(name, names, 1))
        raise UserError(f"unknown key {prefix}{name}{guess}; allowed: {', '.join(prefix + key for key in names)}")
    kind = typing.get_type_hints(schema)[name]
    if typing.get_origin(kind) in (UnionType, typing.Union):
        if value is None and NoneType in typing.get_args(kind):
            return None
        kind, other = typing.get_args(kind)[:2]
        if isinstance(value, Mapping) and typing.get_origin(other) is dict:  # one value, or one for each scope
            items = {str(scope): str(item) if isinstance(item, Mapping) else item for scope, item in value.items()}
            return {scope: checked(schema, name, item, prefix) for scope, item in items.items()}
    if dataclasses.is_dataclass(kind) and isinstance(value, Mapping):
        return build(typing.cast(type, kind), value, f"{prefix}{name}.", required=field_names(kind))
    # A subclass that only changes a default keeps its parent's limits.
    inherited = (getattr(parent, "__dataclass_fields__", {}).get(name) for parent in schema.__mro__)
    limits: Mapping[str, Any] = next((field.metadata for field in inherited if field and field.metadata), {})
    try:
        return _within(limits, _converted(kind, value))
    except (KeyError, TypeError, ValueError, OverflowError):
        shown = text if len(text := str(value)) <= _SHOWN else f"{text[:_SHOWN]}..."
        raise UserError(f"{prefix}{name}={shown} is not possible; allowed: {_allowed(kind, limits)}") from None


def _converted(kind: Any, value: Any) -> Any:
    container, arguments = typing.get_origin(kind), typing.get_args(kind)
    if container in (tuple, list) and isinstance(value, tuple | list):
        return container(_converted(arguments[0], item) for item in value)
    if container is dict and isinstance(value, Mapping):
        return {_converted(arguments[0], key): _converted(arguments[1], item) for key, item in value.items()}
    if kind is Any:
        return value
    if value is None:
        raise ValueError(value)
    return _CONVERTERS[kind]().validate_and_convert(value)


def _within(limits: Mapping[str, Any], value: Any) -> Any:
    if "choices" in limits:
        return {str(choice).lower(): choice for choice in limits["choices"]}[str(value).lower()]
    if "items" in limits and sorted(value) != sorted(limits["items"]):
        raise ValueError(value)
    if "range" in limits:
        items = list(value.values()) if isinstance(value, dict) else value
        for item in items if isinstance(items, tuple | list) else [items]:
            is_finite = -math.inf < item < math.inf
            if not (is_finite and all(_COMPARISONS[words](item, bound) for words, bound in limits["range"].items())):
                raise ValueError(value)
    return value


def _allowed(kind: Any, limits: Mapping[str, Any]) -> str:
    if "choices" in limits:
        return ", ".join(map(str, limits["choices"]))
    if "items" in limits:
        return f"[{','.join(limits['items'])}] in any order"
    if dataclasses.is_dataclass(kind):
        return f"the keys {', '.join(field_names(kind))}"
    if typing.get_origin(kind) in (tuple, list):
        return f"a list, with each item {_allowed(typing.get_args(kind)[0], limits)}"
    if typing.get_origin(kind) is dict:
        return f"{{NAME:VALUE,...}}, with each value {_allowed(typing.get_args(kind)[1], limits)}"
    bounds = " and ".join(f"{words} {bound}" for words, bound in limits.get("range", {}).items())
    return f"{_WORDS.get(kind, kind)} {bounds}".strip()
