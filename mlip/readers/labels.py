"""Find a frame's quantities among its keys, in eV and Å."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlip.config.schema import OFF, DataConfig
from mlip.core.conditions import DIGITS
from mlip.core.errors import UserError
from mlip.core.keys import as_numbers, as_scalar, candidates, forms_of_key, is_blank
from mlip.core.quantities import CHARGE, DIPOLE, ENERGY, FORMS, QUANTITIES, SPIN, Quantity, in_voigt_order
from mlip.core.text import printable
from mlip.readers.raw import RawFrame
from mlip.readers.units import Units

FRAME_WEIGHT = "config_weight"
_WEIGHT_OF = {form.name: form.weight_key for quantity in QUANTITIES.values() for form in quantity.forms}
_FREE = re.compile("free[_-]?", re.IGNORECASE)

Key = tuple[str, str]  # the name of a form, and the file's key
Weights = dict[str, float]  # by MACE's key


@dataclass(frozen=True)
class Labels:
    values: dict[str, Any]  # the quantities that the frame has, in their declared shapes and units
    weight: float
    label_weights: dict[str, float]  # for the labels whose own weight is not 1
    weight_keys: list[str]  # the keys that gave a weight other than 0 and 1
    keys: list[Key]  # the keys that the values came from
    unusable: dict[str, str]  # optional quantities that the frame seems to have, and what is wrong with them
    left_out: list[str]  # optional quantities that are sound, and cannot be learned


def read_labels(frame: RawFrame, config: DataConfig, units: Units, volume: float) -> Labels:
    """Return the frame's quantities and weights. Where the `volume`, in Å³, is zero, the frame has no stress."""
    values, keys, unusable, left_out = {}, {}, {}, []
    weight_keys = _weight_keys(tuple(frame.info))
    weights = _weights(frame.info, weight_keys)
    for name in _possible(tuple(map(config.key, FORMS)), tuple(frame.info), tuple(frame.arrays)):
        if (quantity := QUANTITIES[name]).needs_volume and not volume:
            continue
        is_named = any(config.key(form.name) for form in quantity.forms)
        found: dict[Key, Any] = {}
        try:
            if found := _find(quantity, frame, config, units, volume, weights):
                value, key = _agreed(_prefer_free_energy(found) if quantity is ENERGY else found, quantity)
                if quantity.is_optional and quantity.is_label and not is_named and not np.isfinite(value).all():
                    raise UserError(f"{key[1]} is NaN or inf")
                values[name] = round(value, DIGITS) + 0.0 if name in (CHARGE.name, SPIN.name) else value
                keys[name] = key
        except UserError as error:
            # A model can do without a label. But of two charges, the wrong one would spoil it.
            if is_named or not quantity.is_optional or (found and not quantity.is_label):
                raise
            unusable[name] = str(error)
    # A periodic frame's dipole depends on the branch, and an ion's on an origin that files do not state.
    if DIPOLE.name in values and (frame.pbc.any() or values.get(CHARGE.name)):
        del values[DIPOLE.name], keys[DIPOLE.name]
        left_out.append(DIPOLE.name)
    own = {name: weights.get(_WEIGHT_OF[form], 1.0) for name, (form, _) in keys.items()} if weights else {}
    label_weights = {name: weight for name, weight in own.items() if weight != 1 and QUANTITIES[name].is_label}
    weighing = [weight_keys[name] for name, weight in weights.items() if weight not in (0, 1)]
    frame_weight = weights.get(FRAME_WEIGHT, 1.0)
    return Labels(values, frame_weight, label_weights, weighing, list(keys.values()), unusable, left_out)


@functools.lru_cache(maxsize=256)
def _possible(named: tuple[str | None, ...], info: tuple[str, ...], arrays: tuple[str, ...]) -> list[str]:
    """Return the quantities that are worth looking for in a frame with these keys."""
    key_of = dict(zip(FORMS, named, strict=True))
    return [
        name
        for name, quantity in QUANTITIES.items()
        if not quantity.is_optional
        or any(candidates(f.name, key_of[f.name], arrays if quantity.per_atom else info) for f in quantity.forms)
    ]


@functools.lru_cache(maxsize=1024)
def is_label_key(key: str) -> bool:
    """Return whether a key of a frame's info names a label. There, `charge` is the total and so no label."""
    quantities = (FORMS[form] for form in forms_of_key(key))
    return any(one.is_label and not (one.is_optional and one.per_atom) for one in quantities)


@functools.lru_cache(maxsize=256)
def spelling_of(name: str, keys: tuple[str, ...]) -> str | None:
    """Return the key that spells `name` in any letter case. A weight may lack MACE's `config_`, as GPUMD's does."""
    if name in keys:
        return name
    spellings = (name, name.removeprefix("config_")) if name.endswith("weight") else (name,)
    return next((key for spelling in spellings for key in keys if key.lower() == spelling), None)


def config_type_of(info: Mapping[str, Any]) -> str | None:
    key = spelling_of("config_type", tuple(info))
    return str(info[key]) if key else None


def head_name(info: Mapping[str, Any], head_by: str) -> str:
    """Return the name of the frame's head, or an empty string if it names none."""
    value = info.get(head_by) if head_by in info else next((info[k] for k in info if k.lower() == head_by), None)
    return "" if head_by == OFF or is_blank(value) else printable(str(value).strip())


def _find(
    quantity: Quantity, frame: RawFrame, config: DataConfig, units: Units, volume: float, weights: Weights
) -> dict[Key, Any]:
    """Return the value under each key that may hold the quantity. Naming the key of one form rules out the others."""
    store, forms = frame.arrays if quantity.per_atom else frame.info, quantity.forms
    found = {}
    if quantity is ENERGY and (named := config.key(ENERGY.name)) in frame.arrays and named not in store:
        store = {named: as_numbers(named, frame.arrays[named], (len(frame.numbers),), "one number an atom").sum()}
    for form in [form for form in forms if config.key(form.name)] or forms:
        if weights.get(form.weight_key) == 0:
            continue
        for key in candidates(form.name, config.key(form.name) or frame.label_keys.get(form.name), tuple(store)):
            if not is_blank(store[key]):
                found[form.name, key] = units.converted(form, _shaped(quantity, key, store[key]), volume)
                if form.offset:
                    found[form.name, key] += form.offset
    return found


def _weights(info: Mapping[str, Any], keys: Mapping[str, str]) -> Weights:
    weights = {}
    for name, key in keys.items():
        if key == name or not isinstance(info[key], str):  # a bare `weight` may be a word of the user's own
            weights[name] = as_scalar(key, info[key])
            if not 0 <= weights[name] < np.inf:
                raise UserError(f"{key}={weights[name]} must be a finite number of at least 0")
    return weights


@functools.lru_cache(maxsize=256)
def _weight_keys(keys: tuple[str, ...]) -> dict[str, str]:
    """Return the frame's key for each weight that it gives."""
    return {name: key for name in (FRAME_WEIGHT, *_WEIGHT_OF.values()) if (key := spelling_of(name, keys))}


def _prefer_free_energy(energies: dict[Key, float]) -> dict[Key, float]:
    """Drop an `energy` that stands beside a `free_energy`: with smearing, the forces are the gradient of the latter."""
    for (form, free), value in energies.items():
        if _FREE.search(free) and (twin := energies.get((form, _FREE.sub("", free)))) is not None:
            others = {key: energy for key, energy in energies.items() if not abs(energy - twin) <= 1e-6}
            return {(form, free): value} | others
    return energies


def _agreed(found: dict[Key, Any], quantity: Quantity) -> tuple[Any, Key]:
    """Return the one value that all candidate keys give, and the first of those keys."""
    absolute, relative = quantity.agreement
    (first, value), *others = found.items()
    for other, other_value in others:
        if not np.isfinite(other_value).all():  # left for the check that can skip the frame
            return other_value, other
        gap = np.abs(value - other_value).max()
        if gap > absolute + relative * np.abs(value).max():
            raise UserError(
                f"the keys {first[1]} and {other[1]} give different values of the {first[0]} (by {gap:.3g}); "
                f"pick one with data.{first[0]}_key={first[1]} or data.{other[0]}_key={other[1]}"
            )
    return value, first


def _shaped(quantity: Quantity, key: str, value: Any) -> Any:
    if quantity.per_atom:
        if value.dtype.kind not in "iuf" or value.size != len(value) * quantity.size:
            raise UserError(f"{key} must be {quantity.size} number(s) for each atom, but its shape is {value.shape}")
        return value.astype(float, copy=False).reshape(len(value), *quantity.shape)
    if quantity.shape == (6,):
        flat = as_numbers(key, value, (6, 9), "six or nine numbers")
        return flat if len(flat) == 6 else in_voigt_order(flat)
    if quantity.shape:
        return as_numbers(key, value, (quantity.size,), f"{quantity.size} numbers").reshape(quantity.shape)
    return as_scalar(key, value)
