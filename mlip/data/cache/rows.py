"""Turn a labelled frame into a row of the cache's table, and into its items in the flat arrays."""

import hashlib
import json
import math
from typing import Any

import numpy as np
from ase.data import chemical_symbols, covalent_radii

from mlip.core.errors import UserError
from mlip.core.quantities import FORMS, LABELS, QUANTITIES
from mlip.data.cache.store import IN_CONTENT_HASH
from mlip.graph.neighbors import search_pairs
from mlip.graph.slots import most_neighbors
from mlip.readers.labels import Labels, head_name, is_label_key, spelling_of
from mlip.readers.raw import RawFrame
from mlip.readers.units import unit_keys

SAME_SPOT = 0.01  # Å
UNBALANCED = 0.01  # eV/Å: true forces add up to less
MAX_SHIFT = np.iinfo(np.int16).max  # cells between two unwrapped neighbours
_HASHED_APART = [name for name in QUANTITIES if name not in IN_CONTENT_HASH]
_UNWEIGHTED = {f"{label.name}_weight": 1.0 for label in LABELS}


def tabulate(
    frame: RawFrame, labels: Labels, cutoff: float, head_by: str
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the frame's table row and flat arrays. Raise a UserError if it cannot be trained on."""
    numbers, positions = frame.numbers.astype(np.int64), frame.positions
    if len(numbers) == 0 or numbers.min() < 1 or numbers.max() >= len(chemical_symbols):
        raise UserError("the frame has no atoms, or one that is not a chemical element")
    values = _all_values(labels, len(numbers))
    forces = values["forces"]

    pairs, shifts, distances = search_pairs(frame.positions, frame.cell, frame.pbc, cutoff)
    shortest, ratio, push = np.inf, np.inf, 0.0
    if len(pairs):
        closest = distances.argmin()
        (first, second), shortest = pairs[closest].tolist(), distances[closest]
        if shortest < SAME_SPOT:
            raise UserError(f"atoms {min(first, second)} and {max(first, second)} coincide ({shortest:.2g} Å apart)")
        if np.abs(shifts).max() > MAX_SHIFT:
            raise UserError(f"two neighbours are unwrapped beyond the limit of {MAX_SHIFT:,} cells apart")
        ratio = shortest / (covalent_radii[numbers[first]] + covalent_radii[numbers[second]])
        vector = positions[second] - positions[first] + shifts[closest] @ frame.cell
        push = (forces[second] - forces[first]) @ vector / shortest

    info = _scalar_info(frame, labels)
    called_isolated = str(info.get("config_type", "")).lower().replace("_", "") == "isolatedatom"
    # Rounded, to match a frame that two files print with different digits; adding zero turns -0.0 into 0.0.
    rounded = np.concatenate([positions, frame.cell * frame.pbc[:, None]]).round(4) + 0.0
    has = {name: name in labels.values for name in QUANTITIES}
    scalars = np.array([values["energy"], labels.weight, *(has[name] for name in IN_CONTENT_HASH), *frame.pbc])
    weights = {f"{name}_weight": weight for name, weight in labels.label_weights.items()}
    if weights:  # only then: checkpoints hold the hashes of frames with no such weights
        scalars = np.append(scalars, list((_UNWEIGHTED | weights).values()))
    fixed = frame.fixed_directions() & has["forces"]
    if not forces.all() and not fixed.any() and np.abs(forces.sum(axis=0)).max() > UNBALANCED:
        fixed[~forces.any(axis=1)] = True  # the file has lost the constraint, and kept its zeros
    row = {
        **_force_summary(forces, fixed),
        **{f"has_{name}": has[name] for name in QUANTITIES},
        **{f"{name}_hash": _hash(np.asarray(values[name])) if has[name] else 0 for name in _HASHED_APART},
        "geometry_hash": _hash(numbers, rounded),
        "content_hash": _hash(numbers, positions, frame.cell, forces, values["stress"], scalars),
        "type_hash": _hash(np.array(f"type {info['config_type']}")) if "config_type" in info else 0,
        "head_hash": _hash(np.array(head)) if (head := head_name(info, head_by)) else 0,
        "charges_sum": values["charges"].sum() if has["charges"] else 0.0,
        "cell": frame.cell,
        "pbc": frame.pbc,
        "weight": labels.weight,
        **_UNWEIGHTED | weights,
        "most_neighbors": most_neighbors(pairs),
        "shortest": shortest,
        "shortest_ratio": ratio,
        "push": push,
        "lone": len(numbers) == 1 and (called_isolated or not len(pairs)),
    }
    counts = np.bincount(numbers)
    elements = counts.nonzero()[0]
    arrays = {
        "numbers": numbers,
        "positions": positions,
        "fixed": fixed.any(axis=1),
        "pairs": pairs,
        "shifts": shifts,
        "composition": np.array([elements, counts[elements]]).T,
        "info": np.frombuffer(json.dumps(info).encode(), np.uint8),
    }
    return row | values, arrays | values  # the store knows which of the two a quantity goes in


def _force_summary(forces: np.ndarray, fixed: np.ndarray) -> dict[str, Any]:
    """Return the columns that summarise the `forces` and the `fixed` directions, which are both `[atoms, 3]`."""
    squares, largest = np.vdot(forces, forces), np.abs(forces).max()
    row = {"force_squares": squares, "force_max": largest, "free_force_squares": squares, "free_force_max": largest}
    if not fixed.any():
        return row | {"fixed_atoms": 0, "fixed_hash": 0, "zeroed": False}
    is_fixed = fixed.any(axis=1)
    free, is_zero = forces[~is_fixed], ~(forces * fixed)[is_fixed].any(axis=1)
    return row | {
        "fixed_atoms": is_fixed.sum(),
        "fixed_hash": _hash(np.flatnonzero(is_fixed)),
        # Symmetry makes true zeros too: on a few atoms, or on all of a perfect crystal.
        "zeroed": largest > 0 and is_zero.mean() > 0.5,
        "free_force_squares": np.vdot(free, free),
        "free_force_max": np.abs(free).max(initial=0),
    }


def _all_values(labels: Labels, atoms: int) -> dict[str, Any]:
    """Return the value of every quantity, or its default if the frame lacks it. Refuse values that are not finite."""
    values = {}
    for name, quantity in QUANTITIES.items():
        if (value := labels.values.get(name)) is None:
            shape = (atoms, *quantity.shape) if quantity.per_atom else quantity.shape
            value = np.zeros(shape) if shape else quantity.default
        elif quantity.per_atom and len(value) != atoms:
            raise UserError(f"there are {len(value)} {name} for {atoms} atoms")
        elif not (math.isfinite(value) if type(value) is float else np.isfinite(value).all()):
            bad = np.unique(np.nonzero(~np.isfinite(value))[0])[:5] if quantity.per_atom else ()
            place = f" on atom {', '.join(map(str, bad))}" if len(bad) else ""
            raise UserError(f"the {quantity.noun}{place} is NaN or inf")
        values[name] = value
    return values


def _scalar_info(frame: RawFrame, labels: Labels) -> dict[str, Any]:
    used = {key for form, key in labels.keys if FORMS[form].is_label}  # a run may be grouped by an input
    used.update(unit_keys(tuple(frame.info)))  # the labels are no longer in those units
    info = {key: value.item() if isinstance(value, np.generic) else value for key, value in frame.info.items()}
    if key := spelling_of("config_type", tuple(info)):
        info["config_type"] = info[key]
    return {k: v for k, v in info.items() if isinstance(v, str | int | float) and k not in used and not is_label_key(k)}


def work_between(before: tuple[RawFrame, Labels] | None, after: tuple[RawFrame, Labels]) -> float:
    """Return the energy change that the forces imply by the trapezoid rule, or NaN if the frames are too far apart."""
    if before is None:
        return np.nan
    (old, old_labels), (new, new_labels) = before, after
    old_forces, new_forces = old_labels.values.get("forces"), new_labels.values.get("forces")
    if old_forces is None or new_forces is None or not np.array_equal(old.numbers, new.numbers):
        return np.nan
    step = new.positions - old.positions
    if np.abs(step).max() > 0.5 or (old.cell != new.cell).any():
        return np.nan
    return -0.5 * float(np.vdot(old_forces + new_forces, step))


def _hash(*arrays: np.ndarray) -> int:
    return int.from_bytes(hashlib.sha256(b"".join(array.tobytes() for array in arrays)).digest()[:8], "little")
