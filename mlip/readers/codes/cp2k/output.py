"""Read CP2K's main output: the settings of each run in it, and each calculation of the energy."""

import re
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from ase import units

from mlip.readers.codes.cp2k.cells import metric_of, refined
from mlip.readers.codes.scanning import GHOSTS, UNCONVERGED, Handler, Scanner, Step
from mlip.readers.lines import Lines, open_lines, whole
from mlip.readers.raw import NoFrame, UnfinishedStep

OTHER_METHOD = NoFrame("a force field, QM/MM or SIRIUS gave the energies; compute the structures with METHOD QUICKSTEP")
BIASED = NoFrame("restraints or metadynamics add to the forces; compute the structures again without them")

FORCES_TITLE = r"ATOMIC FORCES in|FORCES\| Atomic forces"
_BIAS = r"(?:DOF\| )?Number of [Ii]nt(?:ra|er)molecular [Rr]estraints:? +[1-9]|METADYN\|"
_SCF_FAILURE = r"Leaving inner SCF loop|\*\*\* SCF run NOT conv|outer SCF loop FAILED"
_MD_REPORT = r"(?:MD(?:_INI)?\| |INITIAL )?"


@dataclass
class Calculation(Step):
    lengths: np.ndarray | None = None  # the cell's, in Å, where the report of an MD step has them
    angles: np.ndarray | None = None
    ends_step: bool = False  # it ends a step of an optimisation, so the files get its forces and stress


@dataclass(slots=True)
class Cp2kRun:
    """A run lasts from one start of the program to its end. What is None was not printed, as at PRINT_LEVEL LOW."""

    kind: str = ""  # RUN_TYPE
    ensemble: str = ""
    numbers: np.ndarray | None = None
    positions: np.ndarray | None = None  # those at the start
    cell: np.ndarray | None = None  # the last that was printed
    periodicity: dict[str, str] = field(default_factory=dict)  # by section: CELL and POISSON
    charge: float | None = None
    multiplicity: float | None = None
    has_free_spin: bool = False
    functional: list[str] = field(default_factory=list)  # the lines on the functional and its dispersion
    objection: NoFrame | None = None
    calculations: list[Calculation] = field(default_factory=list)
    start: Calculation | None = None  # the calculation at `positions`, in an optimisation
    unconverged: str = ""
    has_ended: bool = False
    is_cut: bool = False  # the output ends inside a table or a line


class _Log(Scanner):
    run: Cp2kRun

    def __init__(self, lines: Lines) -> None:
        super().__init__(lines)
        self.run = Cp2kRun()
        self.runs = [self.run]

    def handlers(self) -> dict[str, Handler]:
        return {
            r"CP2K\| version string": self._start_run,
            r"[* ]*PROGRAM ENDED AT|- +(?:T I M I N G|DBCSR STATISTICS)": self.sets("run.has_ended"),
            r"GLOBAL\| Run type": self._run_type,
            r"MD(?:_PAR)?\| Ensemble [Tt]ype": self.reads("run.ensemble", str.strip),
            r"DFT\| Charge ": self.reads("run.charge", self.number),
            r"DFT\| Multiplicity ": self.reads("run.multiplicity", self.number),
            r"FUNCTIONAL\||vdW POTENTIAL\||HFX_INFO\| (?=FRACTION)": self._functional,
            r"Smear method:": self.sets("run.has_free_spin"),
            r"CELL\| Periodicity": lambda text: self._periodicity("CELL", text),
            r"POISSON\| Periodicity": lambda text: self._periodicity("POISSON", text),
            _BIAS: self.sets("run.objection", BIASED),
            r"CELL\| Vector a": self._cell,
            r"CELL\| Vector [bc]": self._stray_vector,
            r"MODULE QUICKSTEP: +ATOMIC COORDINATES IN": self._coordinates,
            # The last word on convergence counts: an outer loop goes on where the inner one gave up.
            r"\*\*\* SCF run converged|outer SCF loop converged": self.sets("run.unconverged", ""),
            _SCF_FAILURE: self.sets("run.unconverged", UNCONVERGED),
            r"ENERGY\| Total FORCE_EVAL(?!.*\) (?:gap|free energy) )": self._energy,
            FORCES_TITLE: self._forces,
            r"STRESS\| (?:Analytical|Numerical) stress tensor|(?:NUMERICAL )?STRESS TENSOR(?= \[)": self._stress,
            rf"{_MD_REPORT}(?:Cell lengths |CELL LNTHS)\[bohr\] *=?": partial(self._cell_report, "lengths", units.Bohr),
            rf"{_MD_REPORT}(?:Cell angles |CELL ANGLS)\[deg\] *=?": partial(self._cell_report, "angles", 1.0),
            r"-+ +Informations at step =|OPT\| Step number": self._end_of_step,
        }

    def _start_run(self, _: str) -> None:
        if self.run.kind:
            self.run = Cp2kRun()
            self.runs.append(self.run)

    def _run_type(self, text: str) -> None:
        if self.run.calculations:
            self._start_run(text)
        self.run.kind = text.strip()

    def _functional(self, text: str) -> None:
        if not self.run.calculations:
            self.run.functional.append(" ".join(text.split()))

    def _periodicity(self, section: str, text: str) -> None:
        if not re.fullmatch(r"NONE|[XYZ]{1,3}", whole(text).strip()):
            raise self.lines.error(f"{text.strip()[:20]!r} is no periodicity")
        self.run.periodicity[section] = text.strip()

    def _cell(self, text: str) -> None:
        """Read the cell. Its vectors have three decimals; since version 8, their lengths and angles have six."""
        unit, vectors, lengths = self.unit_in_brackets(text), [], []
        for row in [text, *(row[1] for row in self.rows(r"CELL\| Vector [bc](.*)", 2))]:
            vectors.append(self.lines.values(row.partition(":")[2], 3))
            lengths.append(self.number(row.rpartition("=")[2]))
        angles = self.vectors(r"CELL\| Angle[^:]*:", 3, columns=1).ravel()
        cell = np.array(vectors)
        is_precise = re.search(r"= *\d+\.\d{4}", text)
        self.run.cell = unit * (refined(cell, metric_of(np.array(lengths), angles)) if is_precise else cell)

    def _stray_vector(self, _: str) -> None:
        raise self.lines.error("the first vector of the cell is missing above")

    def _coordinates(self, text: str) -> None:
        unit, run, numbers, table = self.unit(whole(text)), self.run, [], []
        for atom, row in enumerate(self.rows(r"(\d+) +\d+ +([A-Za-z]+) +\d+ (.*)"), 1):
            if row[1] != str(atom):
                raise self.lines.error(f"expected atom {atom}")
            numbers.append(self.element(row[2]))
            table.append(self.lines.values(row[3], 5))
        positions, core_charges = np.array(table)[:, :3], np.array(table)[:, 3]
        if core_charges.any() and not core_charges.all():
            run.objection = GHOSTS
        if not run.calculations:
            run.numbers, run.positions = np.array(numbers), unit * positions

    def _energy(self, text: str) -> None:
        """Start a calculation with its energy, which under smearing is the free energy."""
        run, match = self.run, re.match(r" *\( *(\S+) *\) +energy +([(\[]\S+[)\]]):?(.*)", text, re.DOTALL)
        if not match:
            raise self.lines.error("expected a method, a unit and an energy") if "\n" in text else UnfinishedStep()
        if not run.kind:
            raise self.lines.error("the run type is missing above")
        if match[1] != "QS":
            run.objection = OTHER_METHOD
        energy = self.unit_in_brackets(f"{match[2]}\n", atomic="hartree") * self.number(match[3])
        run.calculations.append(Calculation(cell=run.cell, energy=energy, unconverged=run.unconverged))
        run.start, run.unconverged = run.start or run.calculations[0], ""

    def _forces(self, text: str) -> None:
        run = self.run
        forces = read_forces(self, text, None if run.numbers is None or run.objection else len(run.numbers))
        if not run.calculations:
            raise self.lines.error("the energy is missing above these forces")
        if run.calculations[-1].forces is None:
            run.calculations[-1].forces = forces

    def _stress(self, text: str) -> None:
        """Take the stress, to which CP2K gives the sign of a pressure."""
        stress = -self.unit_in_brackets(text) * self.vectors(r"(?:STRESS\| +)?[xyzXYZ](?= +[-\d])", 3)
        if self.run.calculations and self.run.calculations[-1].stress is None:
            self.run.calculations[-1].stress = stress

    def _cell_report(self, name: str, unit: float, text: str) -> None:
        if self.run.calculations and getattr(self.run.calculations[-1], name) is None:
            setattr(self.run.calculations[-1], name, unit * np.array(self.lines.values(text, 3)))

    def _end_of_step(self, text: str) -> None:
        if self.run.calculations:
            last = self.run.calculations[-1]
            last.ends_step = True
            if text.split()[:1] == ["0"]:  # strained cells may precede it, for a numerical stress
                self.run.start = last


def read_forces(scanner: Scanner, title: str, atoms: int | None) -> np.ndarray:
    """Return the forces, `[atoms, 3]` in eV/Å. Since 2025, a row has no kind or element, and ends with the norm."""
    unit, forces = scanner.unit_in_brackets(title, atomic="hartree/bohr"), []
    for atom, row in enumerate(scanner.rows(r"(?:FORCES\| +(\d+)|(\d+) +\d+ +[A-Za-z]+) (.*)", atoms), 1):
        if (row[1] or row[2]) != str(atom):
            raise scanner.lines.error(f"expected the force on atom {atom}")
        forces.append(scanner.lines.values(row[3], 4 if row[1] else 3)[:3])
    return unit * np.array(forces)


def read_log(path: Path) -> list[Cp2kRun]:
    with open_lines(path, "ENERGY|") as lines:
        log = _Log(lines)
        try:
            list(log.scan(log.handlers()))
        except UnfinishedStep:
            log.run.is_cut = True
    return log.runs
