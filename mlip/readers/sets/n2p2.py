"""Read the input.data of n2p2 and RuNNer.

ASE's reader holds the whole file, loses the forces after `begin set=train`, and splits a frame at a comment with the
word "begin". dpdata's assumes a cell. Neither sees that a file was cut short.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mlip.graph.neighbors import MAX_ATOMS
from mlip.readers.limits import open_text
from mlip.readers.lines import Lines, element_of, open_lines, whole
from mlip.readers.raw import Format, RawFrame, UnfinishedStep

Columns = list[tuple[str, int]]  # the name and width of each column of an atom's line, after position and element

_START = r"(?i)\A(?:\s*[#!].*\n)*\s*begin\b.*\n\s*(?:comment|lattice|atom|energy|charge|[#!])"
_USUAL_COLUMNS: Columns = [("charges", 1), ("atomic_energy", 1), ("forces", 3)]
_COLUMN = re.compile(r"([\w-]+)(?:\((\d{1,3})\))?")
_NAMES = {"charge": "charges", "force": "forces"}


def why_not_n2p2(path: Path) -> tuple[str, bool] | None:
    """Pass over an input.data without frames, since LAMMPS's structures often have the same name."""
    with open_text(path) as file:
        head = file.read(100_000)
    if re.search(r"(?im)^\s*(?:begin|atom +\S+ +\S+ +\S+ +[a-z]+ )", head):
        return None
    return "has no frames between `begin` and `end`, as n2p2's input.data does", False


def read_n2p2(path: str) -> Iterator[RawFrame]:
    """Yield the frames. The format has no units of its own; Hartree and Bohr are RuNNer's, and the custom."""
    with open_lines(path) as lines:
        for line in lines:
            keyword, *words = line.lower().split()
            if keyword == "begin":
                yield _frame(lines, words)
            elif not line.endswith("\n") and "begin".startswith(keyword):
                raise UnfinishedStep()
            elif keyword[0] not in "#!":
                raise lines.error(f"expected `begin` but found {line.strip()[:80]!r}")


def _frame(lines: Lines, options: list[str]) -> RawFrame:
    columns = _columns(lines, [word for word in options if "=" not in word])
    info: dict[str, Any] = dict(word.split("=", 1) for word in options if word.startswith("set="))
    lattice: list[list[float]] = []
    atoms: list[list[float]] = []
    while (line := lines.following()).strip().lower() != "end":
        keyword, rest = (*whole(line).split(None, 1), " ")[:2]
        match keyword.lower():
            case "atom" if len(atoms) < MAX_ATOMS:
                atoms.append(_atom(lines, rest, sum(width for _, width in columns)))
                if len(atoms) > 1 and atoms[-1] == atoms[-2]:
                    raise lines.error("the line of an atom is repeated")
            case "lattice" if len(lattice) < 3:
                lattice.append(lines.values(rest, 3))
            case "energy" | "charge" | "total_charge" as name:
                info[name.removeprefix("total_")] = lines.values(rest, 1)[0]
            case "comment":
                info.setdefault("comment", rest.strip())
            case _ if keyword[0] not in "#!" and not _is_other_property(keyword, rest):
                raise lines.error(f"{line.strip()[:80]!r} has no place in this frame")
    if not atoms or len(lattice) not in (0, 3):
        raise lines.error(f"the frame has {len(atoms)} atoms and {len(lattice)} lattice vectors")
    return _without_placeholders(np.array(atoms), np.array(lattice or np.zeros((3, 3))), columns, info)


def _columns(lines: Lines, words: list[str]) -> Columns:
    """Return the atoms' columns, which RuNNer 2 may name, as in `begin position(3) element charges forces(3)`."""
    if not words or not words[0].startswith("position"):
        return _USUAL_COLUMNS
    columns = [column for word in words[2:] if (column := _COLUMN.fullmatch(word))]
    if len(columns) != len(words) - 2 or not words[1].startswith("element"):
        raise lines.error("`begin` must name position(3), element and then the other columns")
    return [(_NAMES.get(column[1], column[1]), int(column[2] or 1)) for column in columns]


def _atom(lines: Lines, text: str, width: int) -> list[float]:
    """Return an atom's atomic number, its position and its other columns."""
    words = text.split()
    if len(words) < 4 + width or not (number := element_of(words[3])):
        raise lines.error(f"expected a position, an element and {width} numbers but found {text.strip()[:80]!r}")
    return [number, *lines.values(" ".join([*words[:3], *words[4:], ""]), 3 + width)]


def _is_other_property(keyword: str, rest: str) -> bool:
    """Return whether the line is a further property. RuNNer 2 allows any, and states no units for them."""
    is_known = keyword.lower() in ("atom", "lattice", "begin")
    return keyword.isidentifier() and not is_known and re.fullmatch(r"[-+.\d][-+.\deEdD\s]*", rest) is not None


def _without_placeholders(atoms: np.ndarray, cell: np.ndarray, columns: Columns, info: dict[str, Any]) -> RawFrame:
    """Return the frame without the zeros that stand for unknown values, since the format can omit no column."""
    ends = 4 + np.cumsum([width for _, width in columns], dtype=int)
    arrays = {name: atoms[:, end - width : end] for (name, width), end in zip(columns, ends, strict=True)}
    arrays = {name: values for name, values in arrays.items() if name == "forces" or values.any()}
    if len(atoms) > 1 and not np.any(arrays.get("forces", 0)):
        if info.get("energy") == 0:
            del info["energy"]
        if "energy" not in info or not cell.any():  # only a crystal's symmetry makes all forces vanish
            arrays.pop("forces", None)
    pbc = np.full(3, cell.any())
    return RawFrame(atoms[:, 0].astype(int), atoms[:, 1:4], cell, pbc, info, arrays, ("Hartree", "Bohr"))


FORMAT = Format(
    "n2p2", "n2p2's input.data", read_n2p2, names=r"input\.data", content=("", _START), objection=why_not_n2p2
)
