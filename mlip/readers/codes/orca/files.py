"""Read the files that ORCA writes beside its output: the .engrad, which is a frame of its own, and bare structures."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mlip.core.errors import UserError
from mlip.readers.codes import molecular
from mlip.readers.compression import COMPRESSIONS, READ_ERRORS
from mlip.readers.lines import Lines, element_of, open_lines
from mlip.readers.raw import NoFrame, RawFrame

ENGRAD_START = r"\A[#\s]*Number of atoms[#\s]+\d+[#\s]+The current total energy"
STATE = re.compile(r"(?im)^ *\* *(?:xyz|int|gzmt|pdb)\w* +([-+]?\d+) +(\d+)")  # charge and multiplicity, in an input
_HEADER_LINES = 1000  # an output has echoed the start of its input within so many
_STRUCTURES = ("", "_trj", "_IRC_F", "_IRC_B", "_IRC_F_trj", "_IRC_B_trj", "_IRC_Full_trj", "_MEP_trj")


def is_engrad(path: Path) -> bool:
    return ".engrad" in map(str.lower, path.suffixes[-2:]) or "# Number of atoms" in "".join(_first_lines(path, 3))


def read_engrad(path: Path) -> RawFrame | NoFrame:
    """Return the frame, in Hartree and Bohr. Its charge and multiplicity come from an input beside the file."""
    with open_lines(path) as lines:
        count = lines.atom_count(_data_line(lines).strip())
        energy, *gradient = (_only_value(lines) for _ in range(1 + 3 * count))
        if not lines.following().lstrip().startswith("#"):
            raise lines.error(f"the gradient has more than the {3 * count} values of {count} atoms")
        numbers, positions = zip(*(_atom(lines) for _ in range(count)), strict=True)
        if any(not line.lstrip().startswith("#") for line in lines):
            raise lines.error(f"there are more than {count} atoms")
    if 0 in numbers:
        return molecular.GHOSTS
    info = _state_in_input(path) | {"energy": energy}
    arrays = {"forces": -np.reshape(gradient, (count, 3))}
    cell, pbc = np.zeros((3, 3)), np.zeros(3, bool)
    return RawFrame(np.array(numbers), np.array(positions), cell, pbc, info, arrays, ("Hartree", "Bohr"))


def engrad_of(output: Path) -> Path | None:
    return next((file for base in _bases(output) for file in _existing(base, ".engrad")), None)


def side_files(path: Path) -> list[Path]:
    """Return the run's other files. An XYZ file must say that ORCA wrote it: the user's frames may have that name."""
    if is_engrad(path):
        return [*filter(_is_orcas, _structures(_base(path))), *_existing(_base(path), ".inp")]
    bases = _bases(path)
    structures = [file for base in bases for file in _structures(base) if _is_orcas(file)]
    return structures + [file for base in bases for file in _existing(base, ".engrad")]


def why_not_a_run(path: Path) -> tuple[str, bool] | None:
    """Pass over the outputs of ORCA's first guess, which computes each heavy element's atom at a level of its own."""
    atom = re.fullmatch(r"(.+)_atom\d+\.out", path.name)
    return ("ORCA's guess for an atom", False) if atom and any(_existing(path.with_name(atom[1]), ".out")) else None


def _data_line(lines: Lines) -> str:
    while (line := lines.following()).lstrip().startswith("#"):
        pass
    return line


def _only_value(lines: Lines) -> float:
    if len((line := _data_line(lines)).split()) > 1:
        raise lines.error(f"expected one number but found {line.strip()[:80]!r}")
    return lines.values(line, 1)[0]


def _atom(lines: Lines) -> tuple[int, list[float]]:
    kind, *rest = (line := _data_line(lines)).split(None, 1)
    position = lines.values(rest[0] if rest else line, 3)
    return int(kind[:9]) if kind.isdecimal() else element_of(kind), position  # xtb writes symbols


def _state_in_input(engrad: Path) -> dict[str, float]:
    text = "".join(line for file in _existing(_base(engrad), ".inp") for line in _first_lines(file, _HEADER_LINES))
    states = set(STATE.findall(text))
    return dict(zip(("charge", "spin"), map(float, states.pop()), strict=True)) if len(states) == 1 else {}


def _base(path: Path) -> Path:
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).with_suffix("")


def _bases(output: Path) -> list[Path]:
    """Return the stems that the run's files may have: the output's own, that of its input, and its %base."""
    header = "".join(_first_lines(output, _HEADER_LINES))
    names = re.findall(r'(?i)> *% *base +"([^"\0]{1,200})"', header)
    names += [Path(name).stem for name in re.findall(r"(?m)^NAME = ([^\s\0]{1,200})", header)]
    return [_base(output), *(output.parent / Path(name).name for name in names if Path(name).name)]


def _existing(base: Path, ending: str) -> Iterator[Path]:
    for cased, packing in itertools.product((ending, ending.swapcase()), ("", *COMPRESSIONS)):
        with contextlib.suppress(OSError):  # the name may be too long
            if (file := base.parent / f"{base.name}{cased}{packing}").is_file():
                yield file
                return


def _structures(base: Path) -> Iterator[Path]:
    for kind in _STRUCTURES:
        yield from _existing(base, f"{kind}.xyz")
    for point in itertools.count(1):  # the points of a scan
        if not (files := list(_existing(base, f".{point:03}.xyz"))):
            return
        yield from files


def _is_orcas(xyz: Path) -> bool:
    return "from ORCA-job" in "".join(_first_lines(xyz, 2))


def _first_lines(path: Path, count: int) -> list[str]:
    """Return the first lines, or none of a file that cannot be read, which is reported when its turn comes."""
    with contextlib.suppress(UserError, *READ_ERRORS), open_lines(path) as lines:
        return list(itertools.islice(lines, count))
    return []
