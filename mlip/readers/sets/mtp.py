"""Read the .cfg files of MLIP, the package for moment tensor potentials. Neither ASE nor dpdata reads them."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mlip.config.schema import VOIGT_NAMES
from mlip.core.errors import UserError
from mlip.readers.lines import Lines, element_of, open_lines, whole
from mlip.readers.raw import Format, NoFrame, RawFrame, Steps, UnfinishedStep

_CARTESIAN, _DIRECT = ([f"{kind}_{axis}" for axis in "xyz"] for kind in ("cartes", "direct"))
_FORCES = ["fx", "fy", "fz"]
_NO_NAMES = NoFrame(
    'an MTP .cfg file numbers its elements and does not name them; name the types 0, 1, ... as in "data.element_names='
    '[Si,O]"'
)
# MLIP reads `Stress:` as minus PlusStress, whereas converters write the same numbers under either heading.
_OLD_STRESS = (
    "the stress is not used, since programs differ on the sign and unit of `Stress:` and `Virial:`; write it as "
    "`PlusStress:`, in eV and positive under compression"
)


@dataclass
class _Configuration:
    size: int = 0
    cell: list[list[float]] = field(default_factory=list)
    columns: dict[str, np.ndarray] = field(default_factory=dict)  # each [atoms]
    labels: dict[str, Any] = field(default_factory=dict)
    features: dict[str, str] = field(default_factory=dict)
    has_old_stress: bool = False


def read_mtp(path: str, element_names: list[str] | None) -> Steps:
    """Yield the frames, in eV and Å. PlusStress is the virial: minus the stress, times the volume."""
    with open_lines(path) as lines:
        for line in lines:
            if line.strip().upper() == "BEGIN_CFG":
                configuration = _configuration(lines)
                yield _frame(lines, configuration, element_names) if element_names else _NO_NAMES
            elif not line.endswith("\n") and "BEGIN_CFG".startswith(line.strip()):
                raise UnfinishedStep()
            elif not line.lstrip().startswith("#"):
                raise lines.error(f"expected BEGIN_CFG but found {line.strip()[:80]!r}")


def _configuration(lines: Lines) -> _Configuration:
    found, line = _Configuration(), _next(lines)
    while (keyword := line.split()[0].lower().rstrip(":")) != "end_cfg":
        rest = line.split()[1:]
        if keyword in ("supercell", "atomdata"):
            rows, line = _rows(lines, 3 if keyword == "supercell" else len(rest))
            if keyword == "supercell":
                found.cell = rows
            elif rows:
                found.columns = dict(zip(map(str.lower, rest), np.array(rows).T, strict=True))
            continue
        if keyword == "size":
            found.size = lines.atom_count((rest or _next(lines).split())[0])
        elif keyword == "energy":
            found.labels["energy"] = _exactly(lines, f"{rest[0]} " if rest else _next(lines), 1)[0]
        elif keyword == "plusstress":
            found.labels["virial"] = _tensor(lines, rest)
        elif keyword in ("stress", "virial"):
            _tensor(lines, rest)
            found.has_old_stress = True
        elif keyword == "feature" and rest:
            found.features[rest[0]] = " ".join(rest[1:])
        elif keyword == "features":
            found.features |= dict(zip(rest, _next(lines).split(), strict=False))
        else:
            raise lines.error(f"{line.strip()[:80]!r} has no place in a configuration")
        line = _next(lines)
    return found


def _next(lines: Lines) -> str:
    line = lines.following()
    return line if line.strip().upper() == "END_CFG" else whole(line)


def _exactly(lines: Lines, text: str, count: int) -> list[float]:
    if len(text.split()) > count:
        raise lines.error(f"expected {count} numbers but found {text.strip()[:80]!r}")
    return lines.values(text, count)


def _rows(lines: Lines, width: int) -> tuple[list[list[float]], str]:
    """Return the rows of numbers that follow, and the line after them."""
    rows = []
    while (line := _next(lines)).lstrip()[0] in "+-.0123456789":
        rows.append(_exactly(lines, line, width))
    return rows, line


def _tensor(lines: Lines, heading: list[str]) -> np.ndarray:
    """Return a tensor in Voigt order, whichever order its heading gives."""
    components = [word.lower() for word in heading]
    if sorted(components) != sorted(VOIGT_NAMES):
        raise lines.error(f"a stress must name its components {' '.join(VOIGT_NAMES)}")
    return np.array(_exactly(lines, _next(lines), 6))[[components.index(name) for name in VOIGT_NAMES]]


def _frame(lines: Lines, found: _Configuration, element_names: list[str]) -> RawFrame:
    columns = found.columns
    is_direct = columns.keys() >= set(_DIRECT)
    if not (is_direct or columns.keys() >= set(_CARTESIAN)):
        raise lines.error("the configuration has no positions")
    positions = np.transpose([columns[name] for name in (_DIRECT if is_direct else _CARTESIAN)])
    if found.size not in (0, len(positions)):
        raise lines.error(f"the configuration has {len(positions)} atoms, but its Size is {found.size}")
    if not found.size and (np.diff(columns.get("id", [])) != 1).any():
        raise lines.error("the ids of the atoms are not in turn")
    if len(found.cell) > 3 or (is_direct and len(found.cell) < 3):
        raise lines.error(f"the Supercell has {len(found.cell)} vectors")
    cell = np.array(found.cell + [[0.0] * 3] * (3 - len(found.cell)))
    arrays = {"charges": columns["charge"]} if np.any(columns.get("charge", 0)) else {}
    if columns.keys() >= set(_FORCES):
        arrays["forces"] = np.transpose([columns[name] for name in _FORCES])
    numbers = _numbers(columns.get("type", np.zeros(len(positions))), element_names)
    positions = positions @ cell if is_direct else positions
    pbc, lost = np.abs(cell).max(axis=1) > 0, _OLD_STRESS if found.has_old_stress else ""
    return RawFrame(numbers, positions, cell, pbc, found.features | found.labels, arrays, lost=lost)


def _numbers(types: np.ndarray, element_names: list[str]) -> np.ndarray:
    known = np.isin(types, np.arange(len(element_names)))
    numbers = np.array([element_of(name) for name in element_names])[np.where(known, types, 0).astype(int)] * known
    if not numbers.all():
        raise UserError(
            f"data.element_names ({', '.join(element_names)}) names no element for type {types[numbers.argmin()]:g}; "
            "give one for each type, from 0"
        )
    return numbers


# The format is known by content alone, since AtomEye's structures and many settings files are named *.cfg too.
FORMAT = Format(
    "mtp", "MTP's .cfg", read_mtp, content=("", r"(?i)\A(?:\s*#.*\n)*\s*BEGIN_CFG\b"), settings=("element_names",)
)
