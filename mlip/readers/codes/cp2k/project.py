"""Find the files in a folder that belong to one CP2K project."""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mlip.core.errors import UserError
from mlip.readers.codes.cp2k.files import read_comment
from mlip.readers.codes.scanning import beside
from mlip.readers.compression import READ_ERRORS, plain_name
from mlip.readers.limits import open_text
from mlip.readers.lines import open_lines

TRAJECTORY_NAME = r"(.+)-(pos|frc|vel)-((?:replica_nr_\d+-)?1)\.xyz"

_HEAD = 16_384  # characters, in which an output names its project
_LONGEST_NAME = 40  # CP2K prints no more of a project's name
_NO_OUTPUT = re.compile(r"\.(xyz|wfn|kp|restart|ener|cell|stress|inp|cube|pdos|dcd|pdb|hessian)(\.bak-\d+)?$")


@dataclass(frozen=True)
class _Header:
    project: str = ""  # empty for a file that is no output of CP2K
    moves_atoms: bool = False


@dataclass(frozen=True)
class Project:
    outputs: list[Path]  # one for each restart
    positions: Path | None = None
    forces: Path | None = None
    velocities: Path | None = None
    cells: Path | None = None
    stresses: Path | None = None
    restart: Path | None = None
    force_table: Path | None = None  # the forces of a single point
    start: Path | None = None  # PROJECT.xyz, where it is only the input's structure

    def companions_of(self, path: Path) -> list[Path]:
        """Return the files that are read with `path`. The positions stand for the project, so are no companion."""
        others = [self.forces, self.velocities, self.cells, self.stresses, self.restart, self.force_table, self.start]
        if path == self.positions:
            return [*self.outputs, *filter(None, others)]
        return list(filter(None, others)) if path in self.outputs else []


def project_of(path: Path) -> Project:
    """Return the project of an output or a trajectory. An output is taken without those of other restarts."""
    if not (match := re.fullmatch(TRAJECTORY_NAME, plain_name(path), re.IGNORECASE)):
        return _files(path, _header(path).project, [path])
    name, _, number = match.groups()
    if number != "1":  # an image of a band, whose cell and convergence no file tells
        return Project([])
    return _files(path, name, _outputs(path.parent, name))


def _files(path: Path, name: str, outputs: list[Path]) -> Project:
    positions = beside(path, name, "-pos-1.xyz")
    tables = (beside(path, name, f"{middle}-1_0.xyz") for middle in ("", "-forces", "-force"))
    return Project(
        outputs,
        positions,
        forces=beside(path, name, "-frc-1.xyz") or (_renamed_forces(positions) if positions else None),
        velocities=beside(path, name, "-vel-1.xyz"),
        cells=beside(path, name, "-1.cell"),
        stresses=beside(path, name, "-1.stress"),
        restart=beside(path, name, "-1.restart"),
        force_table=next(filter(None, tables), None),
        start=start if (start := beside(path, name, ".xyz")) and _is_one_bare_structure(start) else None,
    )


def _renamed_forces(positions: Path) -> Path | None:
    """Find forces that FILENAME gave another stem, by the steps, times and energies that they start with."""
    for file in sorted(positions.parent.iterdir()):
        match = re.fullmatch(r"([^.].*)-frc-1\.xyz", plain_name(file), re.IGNORECASE)
        if match and not beside(file, match[1], "-pos-1.xyz"):
            first, known = list(itertools.islice(_steps(file), 3)), dict(itertools.islice(_steps(positions), 1000))
            if {known[number] == rest for number, rest in first if number in known} == {True}:
                return file
    return None


def _steps(path: Path) -> Iterator[tuple[str, tuple[str, ...]]]:
    with contextlib.suppress(*READ_ERRORS, UserError), open_lines(path, "E") as lines:  # its reader reports a fault
        yield from ((one["step"], one.group("time", "energy")) for one in map(read_comment, lines) if one)


def _is_one_bare_structure(path: Path) -> bool:
    """Tell an input's structure from the user's own frames, which may have the project's name too."""
    with contextlib.suppress(*READ_ERRORS, UserError), open_text(path) as file:
        count, comment, atoms = file.readline(100), file.readline(_HEAD), file.read(1_000_000).strip().splitlines()
        return count.strip() == str(len(atoms)) and "=" not in comment
    return False


def _outputs(folder: Path, name: str) -> list[Path]:
    """Return the outputs that name the project or, if it was renamed, those whose own trajectory is missing."""
    files = sorted(file for file in folder.iterdir() if not _NO_OUTPUT.search(plain_name(file).lower()))
    headers = {file: _header(file) for file in files if not file.name.startswith(".")}
    own = [file for file, header in headers.items() if header.project.lower() == name[:_LONGEST_NAME].lower()]
    moving = (file for file, header in headers.items() if header.moves_atoms)
    return own or [file for file in moving if not beside(file, headers[file].project, "-pos-1.xyz")]


def _header(path: Path) -> _Header:
    try:
        return _read_header(path, path.stat().st_mtime_ns, path.stat().st_size) if path.is_file() else _Header()
    except (*READ_ERRORS, UserError):  # the walk through the folder reports the fault
        return _Header()


@functools.lru_cache(maxsize=65_536)
def _read_header(path: Path, *_version: int) -> _Header:
    """Read an output's header. It is cached, since each trajectory in a folder asks about each output."""
    with open_text(path) as file:
        head = file.read(_HEAD)
    if not (match := re.search(r"GLOBAL\| Project name +(\S.*)", head)):
        return _Header()
    project = match[1].strip()[:_LONGEST_NAME].rpartition("/")[2]
    return _Header(project, moves_atoms=bool(re.search(r"GLOBAL\| Run type +(MD|GEO|CELL_OPT)", head)))
