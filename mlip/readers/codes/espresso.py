"""Read the output of Quantum ESPRESSO's pw.x.

ASE's parser takes a step's first marked energy and not its last, gives a restart's first step the positions of the
input, takes unconverged steps for labels, and fails on many tables of bands.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from ase.data import atomic_numbers
from ase.units import create_units

from mlip.readers.codes.functionals import functional_info
from mlip.readers.codes.scanning import charge_info
from mlip.readers.lines import Lines, element_of, open_lines, whole
from mlip.readers.raw import Format, NoFrame, RawFrame, Steps, UnfinishedStep

_UNITS = create_units("2006")  # the constants that ASE converts pw.x's output with
_RYDBERG, _BOHR = _UNITS["Ry"], _UNITS["Bohr"]

_PROGRAM = re.compile(r"Program (\S+) +v")
_MARKS = re.compile(
    r"(?P<atoms>number of atoms/cell *=)"
    r"|(?P<electrons>number of electrons *=)"
    r"|(?P<functional>Exchange-correlation *=)"
    r"|(?P<dispersion>Parameters for Dispersion|DFT-D3 Dispersion|Dispersion XDM|TS-vdW init)"
    r"|(?P<threshold>(scf )?convergence threshold *=)"
    r"|(?P<variable_cell>press convergence thresh)"
    r"|(?P<hybrid>EXX-fraction *=)"
    r"|(?P<alat>celldm\(1\)=)"
    r"|(?P<axes>crystal axes:)"
    r"|(?P<species>atomic species +valence)"
    r"|(?P<sites>site n\. +atom +positions \((alat|a_0) units\))"
    r"|(?P<restart>Atomic positions and unit cell read from)"
    r"|(?P<no_restart>Nothing found)"
    r"|(?P<moved>Atomic positions (read from|from file used)|@ DRIVER MODE.*POSDATA)"
    r"|(?P<cell>CELL_PARAMETERS(?= *(\(|$)))"
    r"|(?P<positions>ATOMIC_POSITIONS(?= *(\(|$)))"
    r"|(?P<scf>Self-consistent Calculation)"
    r"|(?P<bands>Band Structure Calculation)"
    r"|(?P<iteration>iteration #)"
    r"|(?P<energy>!* *total energy *=)"
    r"|(?P<accuracy>estimated scf accuracy *<)"
    r"|(?P<converged>convergence has been achieved)"
    r"|(?P<exchange_goes_on>EXX: now go back)"
    r"|(?P<exchange_converged>EXX self-consistency reached)"
    r"|(?P<not_converged>(EXX )?convergence NOT achieved)"
    r"|(?P<same_again>lsda relaxation)"
    r"|(?P<forces>Forces acting on atoms)"
    r"|(?P<stress>total +stress)"
    r"|(?P<end>JOB DONE)"
)
_DISPERSION = {"Parameters": "D2", "DFT-D3": "D3", "XDM": "XDM", "TS-vdW": "TS"}  # by a word of its line
_AFTER_A_STEP = ("sites", "positions", "moved", "same_again", "end")
# These match the rows of each kind of table, from the first character that is not a space.
_NUMBERS = re.compile(r"(?P<numbers>[-+]?[\d.*]+[\d*] *[-\d*].*)")
_AXIS = re.compile(r"a\(\d\) *= *\((?P<numbers>[^)]*)\)")
_SPECIES = re.compile(r"(?P<kind>\S+) +(?P<valence>\d+\.?\d*) +[\d.*]+ +(?P<element>\w*) *\(")
_SITE = re.compile(r"[\d*]+ +(?P<kind>\S+?) *tau\([ \d*]+\) *= *\((?P<numbers>[^)]*)\)")
_POSITION = re.compile(r"(?P<kind>[^\s*]+) +(?P<numbers>[-+]?\d*\.\d+ *[-\d*].*)")
_FORCE = re.compile(r"atom *[\d*]+ +type *[\d*]+ +force *=(?P<numbers>.*)")

_NOT_CONVERGED = "the SCF cycle stopped before it converged"
_NO_POSITIONS = NoFrame("pw.x did not print their positions, as in the first step of a restart or with a socket driver")
_NOT_SELF_CONSISTENT = NoFrame("an nscf or bands run gives no energy; move it out of the data folder")
_NO_RESULTS = NoFrame("pw.x stopped before they had results")


@dataclass(frozen=True)
class _Row:
    found: re.Match[str]
    numbers: list[float]


@dataclass
class _Table:
    """A table gathers rows until a line is no row, so that one too many or too few is seen."""

    title: str
    pattern: re.Pattern[str]
    length: int | None
    take: Callable[[list[_Row]], None]
    rows: list[_Row] = field(default_factory=list)


@dataclass
class _Step:
    positions: np.ndarray | None = None  # None where the file does not say
    move_mask: np.ndarray | None = None
    is_cell_unknown: bool = False
    has_begun: bool = False
    energy: float | None = None  # the last, in Ry
    is_marked: bool = False  # the energy has a "!", which a low `iprint` also puts on earlier iterations
    is_iterating: bool = False
    is_exchange_converged: bool = False
    has_failed: bool = False
    accuracy: float = 0.0
    forces: np.ndarray | None = None
    stress: np.ndarray | None = None

    @property
    def labels(self) -> set[str]:
        return {name for name in ("energy", "forces", "stress") if getattr(self, name) is not None}


class _Run:
    """This follows one run of pw.x. A file holds several where a job script appended them."""

    def __init__(self, lines: Lines) -> None:
        self.lines = lines
        self.atoms = 0
        self.alat = np.nan  # Å
        self.threshold = np.inf  # the SCF accuracy that counts as converged
        self.is_hybrid = self.has_variable_cell = self.has_ended = False
        self.potentials: dict[str, str] = {}  # the element of each kind, as its pseudopotential has it
        self.valences: dict[str, float] = {}
        self.electrons = np.nan
        self.functional = self.dispersion = ""
        self.kinds: list[str] = []
        self.cell: np.ndarray | None = None
        self.new_cell: np.ndarray | None = None  # it holds for the positions that follow
        self.step = _Step()
        self.steps = 0
        self.labels: set[str] = set()  # those that the step before had
        self.table: _Table | None = None
        self.previous = ""  # the last line outside a table

    def read(self, line: str) -> Steps:
        if self.has_ended or self._is_in_table(line):
            return
        if mark := _MARKS.match(line):
            rest = line[mark.end() :]
            self._follow_header(mark.lastgroup, mark[0], rest)
            yield from self._follow_steps(mark.lastgroup, rest)
            self._follow_scf(mark.lastgroup, mark[0], rest)
        self.previous = line

    def stop(self) -> Steps:
        """Finish a run whose output ends here, with or without its last line."""
        if self.has_ended:
            return
        if table := self.table:
            if len(table.rows) != table.length:
                raise UnfinishedStep()
            table.take(table.rows)
        if self.step.has_failed or (self._is_converged() and self.step.labels >= self.labels):
            yield self._finish_step()
        elif self.step.has_begun or not self.steps:
            raise UnfinishedStep()

    def _follow_header(self, mark: str | None, words: str, rest: str) -> None:
        """Take in a line of the header, which pw.x prints again for a new grid, with fewer digits than the cards."""
        is_needed = self.step.positions is None or self.step.has_begun
        match mark:
            case "atoms":
                self.atoms = self.lines.atom_count(rest.strip()) if rest.endswith("\n") else 0
            case "electrons":
                self.electrons = self.lines.values(rest, 1)[0]
            case "functional":
                self.functional = rest.partition("(")[0]
            case "dispersion":
                self.dispersion = next(name for word, name in _DISPERSION.items() if word in words)
            case "threshold":
                self.threshold = self.lines.values(rest, 1)[0]
            case "variable_cell":
                self.has_variable_cell = True
            case "hybrid":
                self.is_hybrid = self.lines.values(rest, 1)[0] > 0
            case "alat" if is_needed:  # not the `celldm(1) = ` that cell_dofree = 'ibrav' prints, which is no unit
                self.alat = self.lines.values(rest, 1)[0] * _BOHR
            case "axes" if is_needed:
                self.table = _Table("crystal axes", _AXIS, 3, lambda rows: self._take_cell(rows, self.alat))
            case "species":
                self.table = _Table("atomic species", _SPECIES, None, self._take_species)

    def _follow_steps(self, mark: str | None, rest: str) -> Steps:
        step = self.step
        has_results = step.forces is not None or step.stress is not None
        if step.has_begun and (mark in _AFTER_A_STEP or (mark == "scf" and has_results)):
            yield self._finish_step()
        match mark:
            case "sites" if self.step.positions is None:
                self.table = _Table("positions", _SITE, self.atoms, self._take_sites)
            # The geometry of a restart, or one from a socket, may be read after that of the input was printed.
            case "moved":
                self.step.positions = None
            case "restart" | "no_restart":  # pw.x says when the positions differ, but not when the cell does
                self.step.is_cell_unknown = mark == "restart" and self.has_variable_cell
            case "cell" if self.atoms:  # before the header, a card is an echo of the input
                unit = self._unit(rest)
                self.table = _Table("CELL_PARAMETERS", _NUMBERS, 3, lambda rows: self._take_cell(rows, unit))
            case "positions" if self.atoms:
                axes = self._axes_of_positions(rest)
                self.table = _Table("ATOMIC_POSITIONS", _POSITION, self.atoms, lambda rows: self._take_card(rows, axes))
            case "same_again" if step.has_begun:  # pw.x checks that a magnetisation of zero is real
                self.step = _Step(step.positions, step.move_mask)
            case "bands" if not step.has_begun:
                self.steps += 1
                yield _NOT_SELF_CONSISTENT
            case "end":
                self.has_ended = True
                if not self.steps:
                    yield _NO_RESULTS

    def _follow_scf(self, mark: str | None, words: str, rest: str) -> None:
        step = self.step
        match mark:
            case "scf":
                step.has_begun, step.is_marked = True, False
            case "iteration":
                step.is_iterating, step.is_marked = True, False
            case "energy":
                step.energy = self.lines.values(rest, 1)[0]
                step.has_begun, step.is_marked = True, words.startswith("!")
                step.is_exchange_converged = words.startswith("!!")
            case "accuracy":
                step.accuracy = self.lines.values(rest, 1)[0]
            case "converged":
                step.is_iterating = False
            case "exchange_goes_on":
                self.is_hybrid, step.is_marked = True, False
            case "exchange_converged":
                step.is_exchange_converged = True
            case "not_converged":
                step.has_failed = True
            case "forces":
                self.table = _Table("forces", _FORCE, self.atoms, self._take_forces)
            case "stress":
                self.table = _Table("stress", _NUMBERS, 3, self._take_stress)

    def _is_in_table(self, line: str) -> bool:
        if not (table := self.table):
            return False
        if found := table.pattern.match(line):
            whole(line)
            numbers = self.lines.values(found["numbers"] + " ", 3) if "numbers" in found.re.groupindex else []
            table.rows.append(_Row(found, numbers))
            return True
        if not table.rows and not _MARKS.match(line):  # such as a remark on negative densities, before the forces
            return True
        if table.length not in (None, len(table.rows)):
            cause = f"the table of {table.title} has {len(table.rows)} rows, and not {table.length}"
            raise self.lines.error(cause) if line.endswith("\n") else UnfinishedStep()
        self.table = None
        table.take(table.rows)
        return False

    def _unit(self, option: str) -> float:
        """Return a card's unit of length in Å, from the `option` that follows its name."""
        if stated := re.search(r"alat *=([^)]*)\)", option):
            return self.lines.values(stated[1] + " ", 1)[0] * _BOHR
        units = {"(alat)": self.alat, "(bohr)": _BOHR, "(angstrom)": 1.0, "": self.alat}
        if (name := whole(option).strip().lower()) not in units:
            raise self.lines.error(f"the unit {name[:20]!r} is not known")
        return units[name]

    def _axes_of_positions(self, option: str) -> np.ndarray:
        """Return the axes of a card of positions, `[3, 3]` in Å, and put the cell before the card into force."""
        if self.new_cell is not None:
            self.cell, self.new_cell = self.new_cell, None
        elif _NUMBERS.match(self.previous) and len(self.previous.split()) == 3:
            raise self.lines.error("the numbers before ATOMIC_POSITIONS have no heading")
        if self.cell is None:
            raise self.lines.error("there are positions, but no crystal axes before them")
        return self.cell if "(crystal)" in option.lower() else np.identity(3) * self._unit(option)

    def _take_cell(self, rows: list[_Row], unit: float) -> None:
        self.new_cell = _array(rows) * unit

    def _take_species(self, rows: list[_Row]) -> None:
        self.potentials = {row.found["kind"]: row.found["element"] for row in rows}
        self.valences = {row.found["kind"]: float(row.found["valence"]) for row in rows}

    def _take_sites(self, rows: list[_Row]) -> None:
        if self.new_cell is None or np.isnan(self.alat) or not rows:
            raise self.lines.error("the header lacks the number of atoms, celldm(1) or the crystal axes")
        self.kinds = [row.found["kind"] for row in rows]
        self.cell, self.new_cell = self.new_cell, None
        self.step.positions = _array(rows) * self.alat

    def _take_card(self, rows: list[_Row], axes: np.ndarray) -> None:
        flags = [row.found["numbers"].split()[3:] or ["1"] * 3 for row in rows]
        kinds = [row.found["kind"] for row in rows]
        self.kinds = self.kinds or kinds
        if kinds != self.kinds:
            raise self.lines.error("the atoms of ATOMIC_POSITIONS are not those of the header")
        if any(len(three) != 3 or set(three) - {"0", "1"} for three in flags):
            raise self.lines.error("the flags of ATOMIC_POSITIONS are not three of 0 or 1")
        moves = np.array(flags) == "1"
        self.step = _Step(np.array([np.dot(row.numbers, axes) for row in rows]), None if moves.all() else moves)

    def _take_forces(self, rows: list[_Row]) -> None:
        self.step.forces = _array(rows) * _RYDBERG / _BOHR

    def _take_stress(self, rows: list[_Row]) -> None:
        """Take the stress, which pw.x gives as positive in compression."""
        self.step.stress = _array(rows).ravel()[[0, 4, 8, 5, 2, 1]] * (-_RYDBERG / _BOHR**3)

    def _is_converged(self) -> bool:
        step = self.step
        if step.has_failed or not step.is_marked:
            return False
        if step.forces is not None:  # pw.x computes them only after the cycle
            return True
        return step.is_exchange_converged if self.is_hybrid else not step.is_iterating

    def _finish_step(self) -> RawFrame | NoFrame:
        step = self.step
        # With scf_must_converge = .false., pw.x says that a cycle has converged when it gives up. The margins are
        # for the digits printed. A hybrid's inner cycles may have looser thresholds of their own.
        is_accurate = self.is_hybrid or step.accuracy <= 1.1 * self.threshold + 1e-8
        why = "" if self._is_converged() and is_accurate else _NOT_CONVERGED
        self.step, self.steps, self.labels = _Step(), self.steps + 1, step.labels
        if step.energy is None:
            return _NO_RESULTS
        if not self.kinds:
            raise self.lines.error("there is an energy, but no table of positions before it")
        if step.positions is None or step.is_cell_unknown or self.cell is None:
            return _NO_POSITIONS
        energy = step.energy * _RYDBERG  # with smearing, it is the free energy
        info = _present(energy=energy, free_energy=energy, stress=step.stress)
        info |= charge_info(np.array([self.valences.get(kind, np.nan) for kind in self.kinds]), self.electrons)
        info |= functional_info(self.functional, self.dispersion)
        arrays = _present(forces=step.forces, move_mask=step.move_mask)
        elements = {kind: self._element(kind) for kind in set(self.kinds)}
        numbers = np.array([elements[kind] for kind in self.kinds])
        return RawFrame(numbers, step.positions, self.cell, np.ones(3, bool), info, arrays, unconverged=why)

    def _element(self, kind: str) -> int:
        """Return the element of a kind: a symbol with any suffix. Its potential tells whether `Co` is C or Co."""
        symbol = self.potentials.get(kind, "")
        by_name = element_of(kind[:2]) or element_of(kind[:1])
        if symbol in atomic_numbers and (kind.capitalize().startswith(symbol) or not by_name):
            by_name = atomic_numbers[symbol]
        if not by_name or (self.potentials and kind not in self.potentials):
            raise self.lines.error(f"the kind {kind[:20]!r} of this run is no element, or not among its species")
        return by_name


def read_espresso(path: str) -> Steps:
    run, is_empty = None, True
    with open_lines(path, "total energy") as lines:
        for line in map(str.lstrip, lines):
            if program := _PROGRAM.match(line):
                try:
                    yield from run.stop() if run else ()
                except UnfinishedStep:
                    yield _NO_RESULTS
                run = _Run(lines) if program[1] == "PWSCF" else None
                is_empty = is_empty and not run
            elif run:
                yield from run.read(line)
        if is_empty:
            raise UnfinishedStep()
        yield from run.stop() if run else ()


def _array(rows: list[_Row]) -> np.ndarray:
    return np.array([row.numbers for row in rows])


def _present(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


FORMAT = Format(
    "espresso",
    "pw.x output",
    read_espresso,
    names=r".+\.pwo",
    content=("", r"(?m)^ +Program PWSCF +v"),
    is_output=True,
)
