"""Finding a frame's quantities among its keys, in eV and Å."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from ase import units

from mlip.conditions import DIGITS
from mlip.config.schema import OFF, DataConfig
from mlip.data.readers.raw import RawFrame
from mlip.errors import UserError
from mlip.quantities import CHARGE, DIPOLE, ENERGY, FORMS, QUANTITIES, SPIN, Quantity, in_voigt_order
from mlip.text import printable

ENERGY_UNITS = {"eV": 1.0, "kcal/mol": units.kcal / units.mol, "kJ/mol": units.kJ / units.mol, "Hartree": units.Hartree}
LENGTH_UNITS = {"Angstrom": 1.0, "Bohr": units.Bohr}

# Words that mark a key as a reference label. A model's name (MACE_energy) or a part (kinetic_energy) is not one.
_MARK = "ref|reference|dft|qm|true|target|total|tot|potential|pbe|pbe0|pbesol|lda|scan|r2scan|hse|b3lyp|ccsd|ccsdt|mp2"
_MARK += "|vasp|castep|aims|cp2k|qe|orca|gpaw|xtb|info"
_KEYS = {form.name: form.keys for quantity in QUANTITIES.values() for form in quantity.forms}
_CANDIDATE = {form: re.compile(rf"(?:(?:{_MARK})[_-]?)?(?:{keys})(?:[_-](?:{_MARK}))?") for form, keys in _KEYS.items()}
_FREE = re.compile("free[_-]?", re.IGNORECASE)

Key = tuple[str, str]  # the name of a form, and the file's key


@dataclass(frozen=True)
class Labels:
    values: dict[str, Any]  # of the quantities that the frame has, in their declared shapes and units
    weight: float
    keys: list[Key]  # where they came from
    unusable: dict[str, str]  # optional quantities that the frame seems to have, and what is wrong with them
    left_out: list[str]  # those that are sound, and cannot be learned


def unit_names(frame: RawFrame, config: DataConfig) -> tuple[str, str]:
    """The energy and length units of a frame: the user's word, else the format's."""
    energy, length = config.energy_unit or frame.units[0], config.length_unit or frame.units[1]
    if energy not in ENERGY_UNITS or length not in LENGTH_UNITS:
        raise UserError(
            f"the units {energy!r} and {length!r} are not both known; set data.energy_unit "
            f"({', '.join(ENERGY_UNITS)}) and data.length_unit ({', '.join(LENGTH_UNITS)})"
        )
    return energy, length


def read_labels(frame: RawFrame, config: DataConfig, units: tuple[str, str], volume: float) -> Labels:
    """`volume` is in Å³; where it is zero the frame has no stress, whatever its keys say."""
    values, keys, unusable, left_out = {}, {}, {}, []
    for name in _possible(tuple(map(config.key, FORMS)), tuple(frame.info), tuple(frame.arrays)):
        quantity = QUANTITIES[name]
        is_named = any(config.key(form.name) for form in quantity.forms)
        found: dict[Key, Any] = {}
        try:
            if (volume or not quantity.needs_volume) and (found := _find(quantity, frame, config, units, volume)):
                value, key = _agreed(_prefer_free_energy(found) if quantity is ENERGY else found, quantity)
                if quantity.is_optional and quantity.is_label and not is_named and not np.isfinite(value).all():
                    raise UserError(f"{key[1]} is NaN or inf")
                values[name], keys[name] = round(value, DIGITS) + 0.0 if quantity in (CHARGE, SPIN) else value, key
        except UserError as error:
            # A model can do without a label. But of two charges, the wrong one would spoil it.
            if is_named or not quantity.is_optional or (found and not quantity.is_label):
                raise
            unusable[name] = str(error)
    # A periodic frame's dipole depends on the branch, and an ion's on an origin that files do not state.
    if DIPOLE.name in values and (frame.pbc.any() or values.get(CHARGE.name)):
        del values[DIPOLE.name], keys[DIPOLE.name]
        left_out.append(DIPOLE.name)
    return Labels(values, weight_of(frame, "config_weight"), list(keys.values()), unusable, left_out)


@functools.lru_cache(maxsize=256)
def _possible(named: tuple[str | None, ...], info: tuple[str, ...], arrays: tuple[str, ...]) -> list[str]:
    """The quantities that are worth looking for in a frame with these keys."""
    key_of = dict(zip(FORMS, named, strict=True))
    return [
        name
        for name, quantity in QUANTITIES.items()
        if not quantity.is_optional
        or any(_candidates(f.name, key_of[f.name], arrays if quantity.per_atom else info) for f in quantity.forms)
    ]


def read_state(info: Mapping[str, Any]) -> tuple[float | None, float | None]:
    """The total charge and the multiplicity in the `info` of an `Atoms`, under the keys that are found in files."""
    keys, state = tuple(key for key in info if isinstance(key, str)), []
    for quantity in (CHARGE, SPIN):
        given = [(form, key) for form in quantity.forms for key in _candidates(form.name, None, keys)]
        found = {(f.name, key): _scalar(key, info[key]) + f.offset for f, key in given if not _is_blank(info[key])}
        if not np.isfinite(values := list(found.values())).all() or (found and np.ptp(values) > quantity.agreement[0]):
            stated = ", ".join(f"{key}={info[key]}" for _, key in found)
            raise UserError(f"the {quantity.noun} must be one finite number, but info has {stated}")
        state.append(round(values[0], DIGITS) + 0.0 if found else None)
    return state[0], state[1]


def head_name(info: Mapping[str, Any], head_by: str) -> str:
    """Empty for a frame that names none."""
    value = info.get(head_by) if head_by in info else next((info[k] for k in info if k.lower() == head_by), None)
    return "" if head_by == OFF or _is_blank(value) else printable(str(value).strip())


def _find(
    quantity: Quantity, frame: RawFrame, config: DataConfig, units: tuple[str, str], volume: float
) -> dict[Key, Any]:
    """The value under each key that may hold the quantity. Naming the key of one form rules out the other forms."""
    ev, angstrom = ENERGY_UNITS[units[0]], LENGTH_UNITS[units[1]]
    energy_power, length_power = quantity.dimension
    store, forms = frame.arrays if quantity.per_atom else frame.info, quantity.forms
    found = {}
    for form in [form for form in forms if config.key(form.name)] or forms:
        if weight_of(frame, form.mask) == 0:
            continue
        scale = -ev / volume if form.is_virial else ev**energy_power / angstrom**-length_power
        for key in _candidates(form.name, config.key(form.name) or frame.label_keys.get(form.name), tuple(store)):
            if not _is_blank(store[key]):
                found[form.name, key] = _shaped(quantity, key, store[key]) * scale
                if form.offset:
                    found[form.name, key] += form.offset
    return found


def weight_of(frame: RawFrame, key: str) -> float:
    weight = _scalar(key, frame.info[key]) if key in frame.info else 1.0
    if not 0 <= weight < np.inf:
        raise UserError(f"{key}={weight} must be a finite number of at least 0")
    return weight


@functools.lru_cache(maxsize=1024)
def is_label_key(key: str) -> bool:
    """Of a frame's info, which holds no optional label of each atom: there, `charge` is the total."""
    forms = (form for form, one in FORMS.items() if one.is_label and not (one.is_optional and one.per_atom))
    return any(_CANDIDATE[form].fullmatch(key.lower()) for form in forms)


@functools.lru_cache(maxsize=256)
def _candidates(form: str, named: str | None, keys: tuple[str, ...]) -> list[str]:
    return [key for key in keys if (key == named if named else _CANDIDATE[form].fullmatch(key.lower()))]


def _prefer_free_energy(energies: dict[Key, float]) -> dict[Key, float]:
    """With smearing, the forces are the gradient of `free_energy`, not of the `energy` beside it."""
    for (form, free), value in energies.items():
        if _FREE.search(free) and (twin := energies.get((form, _FREE.sub("", free)))) is not None:
            others = {key: energy for key, energy in energies.items() if not abs(energy - twin) <= 1e-6}
            return {(form, free): value} | others
    return energies


def _agreed(found: dict[Key, Any], quantity: Quantity) -> tuple[Any, Key]:
    """The one value that all candidate keys give, and the first of those keys."""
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


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in ("", "none", "null"))


def _numbers(key: str, value: Any, sizes: tuple[int, ...], wanted: str) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind not in "iuf" or array.size not in sizes:
        raise UserError(f"{key} must be {wanted}, but it is {str(value)[:60]!r}")
    return array.astype(float).ravel()


def _scalar(key: str, value: Any) -> float:
    return value if type(value) is float else float(_numbers(key, value, (1,), "one number")[0])


def _shaped(quantity: Quantity, key: str, value: Any) -> Any:
    if quantity.per_atom:
        if value.dtype.kind not in "iuf" or value.size != len(value) * quantity.size:
            raise UserError(f"{key} must be {quantity.size} number(s) for each atom, but its shape is {value.shape}")
        return value.astype(float, copy=False).reshape(len(value), *quantity.shape)
    if quantity.shape == (6,):
        flat = _numbers(key, value, (6, 9), "six or nine numbers")
        return flat if len(flat) == 6 else in_voigt_order(flat)
    if quantity.shape:
        return _numbers(key, value, (quantity.size,), f"{quantity.size} numbers").reshape(quantity.shape)
    return _scalar(key, value)
