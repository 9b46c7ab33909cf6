"""Read the text dumps of LAMMPS, as structures with no labels.

ASE's reader cannot stream a compressed file, takes types for atomic numbers, and gives an energy of zero as a label.
"""

import numpy as np

from mlip.readers.lines import Lines, element_of, open_lines
from mlip.readers.raw import Format, NoFrame, RawFrame, Steps, UnfinishedStep

_NO_NAMES = NoFrame(
    "the LAMMPS dump does not name its elements; dump the column element after `dump_modify ID element Si O`, or name "
    'the types in their order, as in "data.element_names=[Si,O]"'
)
_NO_POSITIONS = NoFrame("the LAMMPS dump has no positions in Å; dump x y z, in the units metal or real")
_CUT = NoFrame("the LAMMPS dump ends inside them")
_FORCES = "the forces of a LAMMPS dump are no labels; if they are meant as such, convert the frames to extended XYZ"

Columns = dict[str, np.ndarray]  # each [atoms], as text


def read_dump(path: str, element_names: list[str] | None) -> Steps:
    with open_lines(path, "ITEM:") as lines:
        atoms, box, is_in_angstrom = 0, None, True
        try:
            for line in lines:
                match line.split():
                    case ["ITEM:", "UNITS"]:
                        is_in_angstrom = lines.following().strip() in ("metal", "real")
                    case ["ITEM:", "TIME" | "TIMESTEP"]:
                        lines.following()
                    case ["ITEM:", "NUMBER", "OF", "ATOMS"]:
                        atoms = lines.atom_count(lines.following().strip())
                    case ["ITEM:", "BOX", "BOUNDS", *words]:
                        box = _box(lines, words)
                    case ["ITEM:", "ATOMS", *names] if atoms and box:
                        columns = _columns(lines, names, atoms)
                        yield _frame(columns, *box, element_names) if is_in_angstrom else _NO_POSITIONS
                        atoms, box = 0, None
                    case _:
                        raise lines.error(f"{line.strip()[:40]!r} is out of place")
        except UnfinishedStep:  # LAMMPS may still be running, and no label is lost
            yield _CUT


def _box(lines: Lines, words: list[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the cell, its origin and the periodic directions."""
    pbc = np.array([word == "pp" for word in words[-3:]] if len(words) >= 3 else [True] * 3)
    if "abc" in words:
        table = lines.table(3, 4)
        return table[:, :3], table[:, 3], pbc
    table = lines.table(3, 3 if "xy" in words else 2)
    xy, xz, yz = table[:, 2] if "xy" in words else (0, 0, 0)
    # The bounds are those of a box around the tilted cell.
    origin = table[:, 0] - [min(xy, 0) + min(xz, 0), min(yz, 0), 0]
    x, y, z = table[:, 1] - table[:, 0] - [abs(xy) + abs(xz), abs(yz), 0]
    return np.array([[x, 0, 0], [xy, y, 0], [xz, yz, z]]), origin, pbc


def _columns(lines: Lines, names: list[str], atoms: int) -> Columns:
    """Read the table of atoms, in the order of their ids."""
    rows = []
    for _ in range(atoms):
        rows.append((line := lines.following()).split())
        if len(rows[-1]) != len(names) or not line.endswith("\n"):
            raise lines.error(f"expected the columns {' '.join(names)[:80]}")
    if "id" in names:
        rows.sort(key=lambda row: int(row[names.index("id")]))
    return {name: np.array(column) for name, column in zip(names, zip(*rows, strict=True), strict=True)}


def _frame(
    columns: Columns, cell: np.ndarray, origin: np.ndarray, pbc: np.ndarray, element_names: list[str] | None
) -> RawFrame | NoFrame:
    style = next((style for style in ("", "u", "s", "su") if all(axis + style in columns for axis in "xyz")), None)
    if style is None:
        return _NO_POSITIONS
    if not (numbers := _numbers(columns, element_names)).all():
        return _NO_NAMES
    positions = np.array([columns[axis + style] for axis in "xyz"], float).T
    positions = positions @ cell if "s" in style else positions - origin
    return RawFrame(numbers, positions, cell, pbc, {}, {}, lost=_FORCES if "fx" in columns else "")


def _numbers(columns: Columns, element_names: list[str] | None) -> np.ndarray:
    """Return the atomic numbers, with 0 where they are not known."""
    types, elements = columns.get("type", np.array([""])), columns.get("element")
    # Without dump_modify, LAMMPS calls every type C.
    if elements is not None and (set(elements) != {"C"} or (len(set(types)) == 1 and not element_names)):
        return np.array(list(map(element_of, elements)))
    names = {str(number): name for number, name in enumerate(element_names or (), 1)}
    return np.array([element_of(names.get(kind, kind)) for kind in types])  # a type may be a label, such as Si


FORMAT = Format(
    "lammps_dump",
    "LAMMPS dumps",
    read_dump,
    content=("", r"\A\s*ITEM: (?s:.*)ITEM: ATOMS "),
    settings=("element_names",),
)
