"""Read the output of Quantum ESPRESSO's pw.x.

ASE's parser takes a step's first marked energy and not its last, gives a restart's first step the positions of the
input, takes unconverged steps for labels, and fails on many tables of bands.
"""

import re
from dataclasses import dataclass

import numpy as np
from ase.data import atomic_numbers
from ase.units import create_units

from mlip.readers.codes.functionals import functional_info
from mlip.readers.codes.scanning import Handler, Scanner, charge_info, present
from mlip.readers.lines import Lines, element_of, open_lines, whole
from mlip.readers.raw import Format, NoFrame, RawFrame, Steps, UnfinishedStep

_UNITS = create_units("2006")  # the constants that ASE converts pw.x's output with
_RYDBERG, _BOHR = _UNITS["Ry"], _UNITS["Bohr"]

_PROGRAM = re.compile(r"\s*Program (\S+) +v")
_RESTART = r"Atomic positions and unit cell read from"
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


@dataclass(slots=True)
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


class _Run(Scanner):
    """This follows one run of pw.x. A file holds several where a job script appended them."""

    def __init__(self, lines: Lines) -> None:
        super().__init__(lines)
        self.next_program = ""  # the one whose first line has ended this run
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

    def handlers(self) -> dict[str, Handler]:
        return {
            r"number of atoms/cell *=": self._atoms,
            r"number of electrons *=": self.reads("electrons", self.number),
            r"Exchange-correlation *=": self.reads("functional", lambda text: text.partition("(")[0]),
            r"Parameters for Dispersion": self.sets("dispersion", "D2"),
            r"DFT-D3 Dispersion": self.sets("dispersion", "D3"),
            r"Dispersion XDM": self.sets("dispersion", "XDM"),
            r"TS-vdW init": self.sets("dispersion", "TS"),
            r"(?:scf )?convergence threshold *=": self.reads("threshold", self.number),
            r"press convergence thresh": self.sets("has_variable_cell"),
            r"EXX-fraction *=": self.reads("is_hybrid", lambda text: self.number(text) > 0),
            r"celldm\(1\)=": self._alat,  # not the `celldm(1) = ` that cell_dofree = 'ibrav' prints, which is no unit
            r"crystal axes:": self._axes,
            r"atomic species +valence": self._species,
            r"site n\. +atom +positions \((?:alat|a_0) units\)": self._sites,
            # On a restart, pw.x says when the positions differ, but not when the cell does.
            _RESTART: self.reads("step.is_cell_unknown", lambda _: self.has_variable_cell),
            r"Nothing found": self.sets("step.is_cell_unknown", False),
            r"Atomic positions (?:read from|from file used)|@ DRIVER MODE.*POSDATA": self._moved,
            r"CELL_PARAMETERS(?= *(?:\(|$))": self._cell_card,
            r"ATOMIC_POSITIONS(?= *(?:\(|$))": self._positions_card,
            r"Self-consistent Calculation": self._start_scf,
            r"Band Structure Calculation": self._bands,
            r"iteration #": self._iteration,
            r"!* *total energy *=": self._energy,
            r"estimated scf accuracy *<": self.reads("step.accuracy", self.number),
            r"convergence has been achieved": self.sets("step.is_iterating", False),
            r"EXX: now go back": self._exchange_goes_on,
            r"EXX self-consistency reached": self.sets("step.is_exchange_converged"),
            r"(?:EXX )?convergence NOT achieved": self.sets("step.has_failed"),
            r"lsda relaxation": self._same_again,
            r"Forces acting on atoms": self._forces,
            r"total +stress": self._stress,
            r"JOB DONE": self._end,
        }

    def read(self) -> Steps:
        """Yield the steps of a run whose output may end with or without its last line."""
        yield from self.scan(self.handlers())
        if self.has_ended:
            return
        if self.step.has_failed or (self._is_converged() and self.step.labels >= self.labels):
            yield self._finish_step()
        elif self.step.has_begun or not self.steps:
            raise UnfinishedStep()

    def take(self) -> str:
        """Return the next line, or an empty string from where another program starts."""
        line = "" if self.next_program else super().take()
        if program := _PROGRAM.match(line):
            self.next_program = program[1]
        return "" if program else line

    def skip_rest(self) -> None:
        while self.take():
            pass

    def _table(self, title: str, pattern: re.Pattern[str], length: int | None) -> tuple[list[re.Match], np.ndarray]:
        """Return the rows and their numbers. It reads until a line is no row, so that one too many or few is seen."""
        rows, numbers = list[re.Match](), []
        while line := self.take().lstrip():
            if row := pattern.match(line):
                whole(line)
                rows.append(row)
                numbers.append(self.lines.values(row["numbers"] + " ", 3) if "numbers" in pattern.groupindex else [])
            elif rows or self.marks.match(line):  # a remark on negative densities may come before the forces
                break
        if not line and len(rows) != length:
            raise UnfinishedStep()
        if length not in (None, len(rows)):
            raise self.lines.error(f"the table of {title} has {len(rows)} rows, and not {length}")
        self.held = line
        return rows, np.array(numbers)

    def _atoms(self, text: str) -> None:
        self.atoms = self.lines.atom_count(text.strip()) if text.endswith("\n") else 0

    def _needs_header(self) -> bool:
        """Return whether the header counts. pw.x prints it again for a new grid, with fewer digits than the cards."""
        return self.step.positions is None or self.step.has_begun

    def _alat(self, text: str) -> None:
        if self._needs_header():
            self.alat = self.number(text) * _BOHR

    def _axes(self, _: str) -> None:
        if self._needs_header():
            self.new_cell = self._table("crystal axes", _AXIS, 3)[1] * self.alat

    def _species(self, _: str) -> None:
        rows = self._table("atomic species", _SPECIES, None)[0]
        self.potentials = {row["kind"]: row["element"] for row in rows}
        self.valences = {row["kind"]: float(row["valence"]) for row in rows}

    def _sites(self, _: str) -> Steps:
        yield from self._end_step()
        if self.step.positions is None:
            rows, positions = self._table("positions", _SITE, self.atoms)
            if self.new_cell is None or np.isnan(self.alat) or not rows:
                raise self.lines.error("the header lacks the number of atoms, celldm(1) or the crystal axes")
            self.kinds = [row["kind"] for row in rows]
            self.cell, self.new_cell = self.new_cell, None
            self.step.positions = positions * self.alat

    def _moved(self, _: str) -> Steps:
        """Forget the input's geometry, since that of a restart, or one from a socket, is read after it was printed."""
        yield from self._end_step()
        self.step.positions = None

    def _cell_card(self, option: str) -> None:
        if self.atoms:  # before the header, a card is an echo of the input
            self.new_cell = self._unit(option) * self._table("CELL_PARAMETERS", _NUMBERS, 3)[1]

    def _positions_card(self, option: str) -> Steps:
        yield from self._end_step()
        if not self.atoms:
            return
        axes = self._axes_of_positions(option)
        rows, coordinates = self._table("ATOMIC_POSITIONS", _POSITION, self.atoms)
        flags = [row["numbers"].split()[3:] or ["1"] * 3 for row in rows]
        kinds = [row["kind"] for row in rows]
        self.kinds = self.kinds or kinds
        if kinds != self.kinds:
            raise self.lines.error("the atoms of ATOMIC_POSITIONS are not those of the header")
        if any(len(three) != 3 or set(three) - {"0", "1"} for three in flags):
            raise self.lines.error("the flags of ATOMIC_POSITIONS are not three of 0 or 1")
        moves = np.array(flags) == "1"
        self.step = _Step(np.array([np.dot(row, axes) for row in coordinates]), None if moves.all() else moves)

    def _start_scf(self, _: str) -> Steps:
        if self.step.forces is not None or self.step.stress is not None:
            yield from self._end_step()
        self.step.has_begun, self.step.is_marked = True, False

    def _bands(self, _: str) -> Steps:
        if not self.step.has_begun:
            self.steps += 1
            yield _NOT_SELF_CONSISTENT

    def _iteration(self, _: str) -> None:
        self.step.is_iterating, self.step.is_marked = True, False

    def _energy(self, text: str) -> None:
        step, line = self.step, self.line.lstrip()
        step.energy, step.has_begun = self.number(text), True
        step.is_marked, step.is_exchange_converged = line.startswith("!"), line.startswith("!!")

    def _exchange_goes_on(self, _: str) -> None:
        self.is_hybrid, self.step.is_marked = True, False

    def _same_again(self, _: str) -> Steps:
        """Begin a step at the same positions, in which pw.x checks that a magnetisation of zero is real."""
        if (step := self.step).has_begun:
            yield self._finish_step()
            self.step = _Step(step.positions, step.move_mask)

    def _forces(self, _: str) -> None:
        self.step.forces = self._table("forces", _FORCE, self.atoms)[1] * _RYDBERG / _BOHR

    def _stress(self, _: str) -> None:
        """Take the stress, which pw.x gives as positive in compression."""
        self.step.stress = self._table("stress", _NUMBERS, 3)[1].ravel()[[0, 4, 8, 5, 2, 1]] * (-_RYDBERG / _BOHR**3)

    def _end(self, _: str) -> Steps:
        yield from self._end_step()
        if not self.steps:
            yield _NO_RESULTS
        self.has_ended = True
        self.skip_rest()

    def _end_step(self) -> Steps:
        if self.step.has_begun:
            yield self._finish_step()

    def _unit(self, option: str) -> float:
        """Return a card's unit of length in Å, from the `option` that follows its name."""
        if stated := re.search(r"alat *=([^)]*)\)", option):
            return self.number(stated[1] + " ") * _BOHR
        units = {"(alat)": self.alat, "(bohr)": _BOHR, "(angstrom)": 1.0, "": self.alat}
        if (name := whole(option).strip().lower()) not in units:
            raise self.lines.error(f"the unit {name[:20]!r} is not known")
        return units[name]

    def _axes_of_positions(self, option: str) -> np.ndarray:
        """Return the axes of a card of positions, `[3, 3]` in Å, and put the cell before the card into force."""
        if self.new_cell is not None:
            self.cell, self.new_cell = self.new_cell, None
        elif _NUMBERS.match(self.line_before.lstrip()) and len(self.line_before.split()) == 3:
            raise self.lines.error("the numbers before ATOMIC_POSITIONS have no heading")
        if self.cell is None:
            raise self.lines.error("there are positions, but no crystal axes before them")
        return self.cell if "(crystal)" in option.lower() else np.identity(3) * self._unit(option)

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
        info = present(energy=energy, free_energy=energy, stress=step.stress)
        info |= charge_info(np.array([self.valences.get(kind, np.nan) for kind in self.kinds]), self.electrons)
        info |= functional_info(self.functional, self.dispersion)
        arrays = present(forces=step.forces, move_mask=step.move_mask)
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
    with open_lines(path, "total energy") as lines:
        run, is_empty = _Run(lines), True
        run.skip_rest()
        while program := run.next_program:
            run = _Run(lines)
            if program != "PWSCF":
                run.skip_rest()
                continue
            is_empty = False
            try:
                yield from run.read()
            except UnfinishedStep:
                if not run.next_program:
                    raise
                yield _NO_RESULTS
        if is_empty:
            raise UnfinishedStep()


FORMAT = Format(
    "espresso",
    "pw.x output",
    read_espresso,
    names=r".+\.pwo",
    content=("", r"(?m)^ +Program PWSCF +v"),
    is_output=True,
)
