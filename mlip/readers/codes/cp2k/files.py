"""Read the files that CP2K writes beside its main output: positions, forces, cells, stresses and the restart."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from ase import units

from mlip.readers.codes.cp2k.output import FORCES_TITLE, read_forces
from mlip.readers.codes.scanning import Scanner
from mlip.readers.lines import open_lines, whole

_REAL = r"-?\d+\.\d+"
# These match the comment lines of FORMAT XMOL and EXTXYZ. An optimisation has no time. Energies are in Hartree.
_XMOL = re.compile(rf"\s*i = *(?P<step>\d+),(?: time = *(?P<time>{_REAL}),)? E = *(?P<energy>{_REAL})\s*")
_EXTXYZ = re.compile(
    rf'\s*Lattice="(?P<cell>[^"]*)" Properties=\S+ pbc="(?P<pbc>[TF ]*)" '
    rf"Step= *(?P<step>\d+)(?: Time= *(?P<time>-?\d*\.\d+))? Energy= *(?P<energy>{_REAL})\s*"
)

Moment = tuple[int, float]  # a step's number, and its time in fs


@dataclass(frozen=True)
class TrajectoryFrame:
    """This is one frame of PROJECT-pos-1.xyz or PROJECT-frc-1.xyz."""

    moment: Moment
    is_dynamics: bool
    energy: float  # eV
    kinds: list[str]
    vectors: np.ndarray  # [atoms, 3], in the file's unit
    cell: np.ndarray | None
    pbc: tuple[bool, ...] | None


@dataclass
class Restart:
    """PROJECT-1.restart holds the run's input, without the values that are defaults."""

    values: dict[str, str] = field(default_factory=dict)  # by paths such as FORCE_EVAL/DFT/CHARGE

    def numbers(self, path: str, count: int) -> list[float] | None:
        try:
            values = [float(word) for word in self.values.get(path, "").split()]
        except ValueError:
            return None
        return values if len(values) == count else None

    @property
    def cell(self) -> np.ndarray | None:
        rows = [self.numbers(f"FORCE_EVAL/SUBSYS/CELL/{name}", 3) for name in "ABC"]
        return None if None in rows else np.array(rows)


def read_comment(line: str) -> re.Match[str] | None:
    return _XMOL.fullmatch(line) or _EXTXYZ.fullmatch(line)


def read_snapshots(path: Path) -> Iterator[TrajectoryFrame]:
    with open_lines(path, "E") as lines:
        scanner = Scanner(lines)
        while count := scanner.take():
            atoms, comment = scanner.atom_count(count), scanner.take()
            if not (match := read_comment(whole(comment))):
                raise lines.error("expected CP2K's comment line, with a step number and an energy")
            rows = [(row[1], lines.values(row[2], 3)) for row in scanner.rows(r"([A-Za-z]\S*) (.*)", atoms)]
            box = match.groupdict()
            yield TrajectoryFrame(
                moment=(int(match["step"]), float(match["time"] or 0)),
                is_dynamics=match["time"] is not None,
                energy=units.Hartree * float(match["energy"]),
                kinds=[kind for kind, _ in rows],
                vectors=np.array([vector for _, vector in rows]),
                cell=np.reshape(lines.values(f"{box['cell']} ", 9), (3, 3)) if "cell" in box else None,
                pbc=tuple(flag == "T" for flag in box["pbc"].split()) if "pbc" in box else None,
            )


def read_matrices(path: Path, columns: int) -> dict[Moment, list[np.ndarray]]:
    """Return the matrices of a .cell or .stress file. A restart appends to it, so a moment may have several."""
    matrices = defaultdict(list)
    with open_lines(path, ".") as lines:
        for line in lines:
            if line.endswith("\n") and not line.lstrip().startswith("#"):
                step, time, *values = lines.values(line, columns)
                matrices[int(np.nan_to_num(step)), time].append(np.reshape(values[:9], (3, 3)))
    return matrices


def read_force_tables(path: Path) -> list[np.ndarray]:
    """Return the tables in the file of FORCE_EVAL/PRINT/FORCES, which is named .xyz and is no XYZ."""
    tables: list[np.ndarray] = []
    with open_lines(path, "FORCES") as lines:
        scanner = Scanner(lines)
        list(scanner.scan({FORCES_TITLE: lambda title: tables.append(read_forces(scanner, title, None))}))
    return tables


def read_restart(path: Path) -> Restart:
    restart = Restart()
    sections: list[str] = []
    with open_lines(path) as lines:
        for line in lines:
            key, _, value = line.expandtabs().strip().partition(" ")
            if (key := key.upper()) == "&END":
                del sections[-1:]
            elif key.startswith("&"):
                sections.append(key[1:])
            elif len(sections) < 5 and line.endswith("\n"):
                restart.values["/".join([*sections, key])] = value.strip().strip('"')
    return restart
