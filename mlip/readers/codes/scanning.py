"""Scan the text output of a DFT code: marked lines, tables, units, and a step's results."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
from ase import units

from mlip.core.quantities import in_voigt_order
from mlip.readers.compression import COMPRESSIONS
from mlip.readers.lines import Lines, element_of, whole
from mlip.readers.raw import NoFrame, RawFrame, UnfinishedStep

Handler = Callable[[str], Iterable[Any] | None]  # takes the rest of a line after its mark, and may yield steps

UNCONVERGED = "the SCF cycle did not converge"
STOPPED = NoFrame("the calculation stopped before the step had its results, and a later one follows in the file")
GHOSTS = NoFrame("there are ghost atoms, whose basis functions change the energy; compute the atoms alone")

_TABLE_HEADING = 6  # lines, at most, between a table's title and its first row
_UNITS = (  # in eV and Å
    {"ev": 1.0, "mev": 1e-3, "ha": units.Hartree, "hartree": units.Hartree, "ry": units.Rydberg}
    | {"kcal": units.kcal, "kj": units.kJ, "mol": units.mol}
    | {"kcalmol": units.kcal / units.mol, "kjmol": units.kJ / units.mol}
    | {"a": 1.0, "ang": 1.0, "angstrom": 1.0, "bohr": units.Bohr, "a0": units.Bohr, "nm": 10.0, "pm": 0.01}
    | {"gpa": units.GPa, "mpa": 1e-3 * units.GPa, "pa": units.Pascal}
    | {"bar": units.bar, "kbar": 1e3 * units.bar, "atm": 1.01325 * units.bar}
)


@dataclass
class Step:
    """A step is a structure and its results so far, in eV and Å."""

    numbers: np.ndarray | None = None  # [atoms]
    positions: np.ndarray | None = None  # [atoms, 3]
    cell: np.ndarray | None = None  # [3, 3]
    energy: float | None = None  # the one whose gradient the forces are
    forces: np.ndarray | None = None  # [atoms, 3]
    stress: np.ndarray | None = None  # [3, 3], positive in tension
    move_mask: np.ndarray | None = None  # [atoms, 3]
    pbc: tuple[bool, ...] = (True, True, True)
    state: Mapping[str, float | str] = field(default_factory=dict)  # total charge, multiplicity and functional
    unconverged: str = ""
    lost: str = ""  # see `RawFrame`

    def frame(self) -> RawFrame:
        assert self.numbers is not None and self.positions is not None
        stress = None if self.stress is None else in_voigt_order(self.stress.ravel())
        return RawFrame(
            self.numbers,
            self.positions,
            self.cell if self.cell is not None and any(self.pbc) else np.zeros((3, 3)),
            np.array(self.pbc),
            present(energy=self.energy, stress=stress, **self.state),
            present(forces=self.forces, move_mask=self.move_mask),
            unconverged=self.unconverged,
            lost=self.lost,
        )

    def lacks_labels_of(self, other: "Step | None") -> bool:
        """Return whether the step has no forces, or lacks the `other`'s stress: the sign of a file that was cut."""
        return self.forces is None or (other is not None and other.stress is not None and self.stress is None)


class Scanner:
    """A scanner goes through an output from one marked line to the next, and reads the tables below them."""

    def __init__(self, lines: Lines) -> None:
        self.lines = lines
        self._source = iter(lines)
        self.held = ""  # the line that showed a table to have ended
        self.line = self.line_before = ""  # the line that `scan` is at, and the one that it was at before

    def scan(self, handlers: Mapping[str, Handler]) -> Iterator[Any]:
        """Call the handler of each line that starts with its pattern, which must have no capturing group."""
        self.marks = re.compile(r"\s*+(?:" + "|".join(f"({pattern})" for pattern in handlers) + ")")
        in_order = list(handlers.values())
        while line := self.take():
            self.line, self.line_before = line, self.line
            if match := self.marks.match(line):
                yield from in_order[(match.lastindex or 0) - 1](line[match.end() :]) or ()

    def sets(self, path: str, value: Any = True) -> Handler:
        """Return a handler that sets a field of the scanner, such as `run.has_ended`, to `value`."""
        return self.reads(path, lambda _: value)

    def reads(self, path: str, parse: Callable[[str], Any]) -> Handler:
        """Return a handler that parses the rest of its line into such a field."""
        owner, _, name = path.rpartition(".")
        return lambda text: setattr(attrgetter(owner)(self) if owner else self, name, parse(text))

    def take(self) -> str:
        """Return the next line, or an empty string at the end of the file."""
        line, self.held = self.held or next(self._source, ""), ""
        return line

    def rows(self, pattern: str, count: int | None = None) -> Iterator[re.Match[str]]:
        """Yield the rows of the table that follows. It is read to its end, so that a lost or repeated row shows."""
        row, found = re.compile(rf"\s*{pattern}", re.DOTALL), 0
        for _ in range(_TABLE_HEADING + 1):
            if match := row.match(line := self.take()):
                break
        while match and line.endswith("\n"):
            found += 1
            yield match
            match = row.match(line := self.take())
        if not line.endswith("\n") and (count is None or found < count):
            raise UnfinishedStep()
        if not found or count not in (None, found):
            raise self.lines.error(f"the table that ends here has {found} rows{f', not {count}' if count else ''}")
        self.held = line

    def vectors(self, prefix: str, count: int | None, columns: int = 3) -> np.ndarray:
        """Return a table, `[count, columns]`, whose rows have numbers after the pattern `prefix`."""
        return np.array([self.lines.values(row["rest"], columns) for row in self.rows(f"{prefix}(?P<rest>.*)", count)])

    def number(self, text: str) -> float:
        return self.lines.values(text, 1)[0]

    def atom_count(self, text: str) -> int:
        return self.lines.atom_count(whole(text).strip().lstrip("+"))

    def element(self, kind: str) -> int:
        if number := element_of(kind):
            return number
        raise self.lines.error(f"the name {kind[:20]!r} does not begin with the symbol of an element")

    def unit(self, name: str) -> float:
        if (size := size_of_unit(name)) is None:
            raise self.lines.error(f"the unit {name.strip()[:30]!r} is not known (the code's default is)")
        return size

    def unit_in_brackets(self, text: str, atomic: str = "") -> float:
        """Return the size of the first bracketed unit in `text`. `atomic` is what a.u. stands for here."""
        name = match[1] if (match := re.search(r"[(\[]([^()\[\]]*)[)\]]", whole(text))) else text
        return self.unit(atomic if name == "a.u." else name)


@dataclass(slots=True)
class OutputRun:
    """A run lasts from one start of the program to its end."""

    atoms: int = 0
    functional: str = ""
    objection: NoFrame | None = None  # why none of its steps is a label
    is_announced: bool = False  # the next energy is that of the structure last printed
    step: Step | None = None  # the step that has its energy, and may get more
    previous: Step | None = None
    has_ended: bool = False


class RunScanner(Scanner):
    """This scanner goes through an output to which several runs may have been appended."""

    run: Any  # an `OutputRun`, in which a subclass gathers what it has read of the current run
    handlers: Callable[[], Mapping[str, Handler]]
    was_stopped: Callable[[], bool]  # whether the current run was cut short inside a step
    end_run: Callable[[], Iterator[Any]]  # yields what a run that was not cut short still holds

    def steps(self, first_run: OutputRun) -> Iterator[Any]:
        self.run = first_run
        yield from self.scan(self.handlers())
        if self.was_stopped():
            raise UnfinishedStep()
        yield from self.end_run()

    def start_run(self, _: str) -> Iterator[Any]:
        if self.run.atoms:
            yield from [STOPPED] if self.was_stopped() else self.end_run()
        self.run = type(self.run)()


def present(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def size_of_unit(name: str) -> float | None:
    """Return the size in eV and Å of a unit such as GPa, eV/A or hartree*bohr^-1, or None if it is not known."""
    size = 1.0
    for factor in re.split(r"\*|(?=/)", name.strip().lower().replace("**", "^")):
        match = re.fullmatch(r"(/?)(\w+)(?:\^(-?\d))?", factor)
        if not match or match[2] not in _UNITS:
            return None
        size *= _UNITS[match[2]] ** (int(match[3] or 1) * (-1 if match[1] else 1))
    return size


def electronic_state(charge: float | None, multiplicity: float | None, is_molecule: bool) -> dict[str, float]:
    """Return the charge and spin as entries of a frame's info. A crystal omits the defaults, as other codes' do."""
    given = ("charge", charge, 0), ("spin", multiplicity, 1)
    return {key: value for key, value, plain in given if value is not None and (is_molecule or value != plain)}


def charge_info(valences: np.ndarray, electrons: float) -> dict[str, float]:
    """Return the charge of a cell as an entry of its info, unless it is neutral. `valences` is [atoms]."""
    charge = float(valences.sum() - electrons)
    rounding = 0.005 * np.count_nonzero(valences % 0.25)  # a third of an electron is printed as 0.33
    return {"charge": round(charge, 6)} if abs(charge) > rounding + 1e-4 else {}


def mask_from_zeros(forces: np.ndarray, is_symmetrised: bool = True) -> np.ndarray | None:
    """Return a move mask where fixed atoms show only by zero forces. Symmetry makes zeros too, but no net force."""
    is_zero = forces == 0
    is_meant = is_zero.all(axis=1, keepdims=True) | (is_zero.sum(axis=0) > 1)  # not just a small number, rounded
    is_fixed = is_zero & is_meant & (np.abs(forces.sum(axis=0)) > 1e-4)
    if not is_symmetrised and not is_zero.all():  # noise leaves no free atom with three zeros
        is_fixed |= is_zero.all(axis=1, keepdims=True)
    return ~is_fixed if is_fixed.any() else None


def beside(path: Path, stem: str, ending: str = "") -> Path | None:
    """Return the file of that name in the same folder as `path`, perhaps compressed or in another letter case.

    It tries names, since listing a folder of many runs for each of them would take quadratic time.
    """
    name = stem + ending
    spellings = dict.fromkeys([name, stem + ending.upper(), name.lower(), name.upper(), name.swapcase()])
    candidates = (path.parent / (spelling + suffix) for spelling in spellings for suffix in ("", *COMPRESSIONS))
    return next((candidate for candidate in candidates if candidate.is_file()), None)
