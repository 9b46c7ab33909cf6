"""Read VASP's OUTCAR.

ASE's parser takes force-field steps and unconverged ones for labels. It fails on steps without positions, on further
columns, and on versions that print the energy before the forces.
"""

import re
from dataclasses import dataclass, field

import numpy as np

from mlip.readers.codes.vasp import common as vasp
from mlip.readers.lines import Lines, open_lines, whole
from mlip.readers.raw import Format, NoFrame, RawFrame, Steps, UnfinishedStep

_END_OF_STEP = "FREE ENERGIE OF THE ION-ELECTRON SYSTEM"
_TAGS = (
    "NELM|EDIFF|ICHARG|I?ALGO|ISIF|LCALCEPS|ML_(?:FF_)?LMLFF|ML_MODE|NELECT|GGA|XC|LHFCALC|AEXX|HFSCREEN"
    r"|METAGGA(?! *= *[TF]\s)"  # an older switch has the same name
)
_MARKS = re.compile(
    r"(?P<iteration>-+ Iteration *(?P<ionic>[\d*]+) *\( *(?P<electronic>\d{1,9})\))"
    r"|(?P<change>total energy-change[^:]*:)"
    r"|(?P<not_reached>-+ aborting loop EDIFF was not reached)"
    r"|(?P<aborted>hard stop encountered)"
    r"|(?P<stress>in kB)"
    r"|(?P<cell>direct lattice vectors)"
    r"|(?P<forces>POSITION +TOTAL-FORCE)"
    rf"|(?P<energy>(ML )?{_END_OF_STEP})"
    r"|(?P<version>vasp\.\d)"
    r"|(?P<potential>POTCAR:)"
    r"|(?P<counts>ions per type *=)"
    r"|(?P<valences>ZVAL *=)"
    rf"|(?P<tag>(?P<name>{_TAGS}) *= *(?P<value>[^\s;]+))"
    r"|(?P<atoms>number of dos.*NIONS *= *(?P<nions>\d{1,9}))"
    r"|(?P<end>General timing and accounting)"
)
_NO_POSITIONS = NoFrame("VASP printed no positions for them, as with NWRITE = 0; the run's vasprun.xml has every step")
_STOPPED = NoFrame("a run stopped in them, before the next run in the same file began")


@dataclass
class _Step:
    ionic: str = ""  # the ionic step's number
    iterations: int = 0
    changes: list[float] = field(default_factory=list)  # the energy's, in the last two iterations
    verdict: str = ""  # why VASP itself says that it is not converged
    is_interleaved: bool = False
    is_predicted: bool = False  # the force field made the step
    stress: np.ndarray | None = None
    cell: np.ndarray | None = None
    table: np.ndarray | None = None  # [atoms, 6]: positions and forces
    energies: dict[str, float] = field(default_factory=dict)


class _Run:
    """This follows one run of VASP. A file holds several where a job script appended them."""

    def __init__(self, lines: Lines) -> None:
        self.lines = lines
        self.potentials: list[str] = []  # the title in each POTCAR line
        self.counts: list[int] = []  # the atoms of each type
        self.atom_count = 0
        self.numbers = np.zeros(0, int)
        self.valences = np.array([np.nan])  # [atoms], once they are known
        self.incar: dict[str, str] = {}  # VASP 6 echoes it first
        self.tags: dict[str, str] = {}
        self.step = _Step()
        self.steps = 0
        self.first: RawFrame | None = None
        self.has_energy_last = False  # versions up to 5.2.2 print the energy before the forces
        self.has_ended = False

    def read(self, mark: re.Match[str], rest: str) -> Steps:
        """Take in a marked line, and the block that it heads. `rest` is what follows the mark."""
        match mark.lastgroup:
            case "iteration":
                yield from self._iteration(mark["ionic"], int(mark["electronic"]))
            case "change":
                self.step.changes = [*self.step.changes[-1:], _change(rest)]
            case "not_reached" if self._settings().number("EDIFF") != 0:
                self.step.verdict = vasp.RAN_INTO_NELM
            case "aborted":
                self.step.verdict = "LABORT stopped the SCF cycle before it converged"
            case "stress":
                self.step.stress = vasp.stress_from_row(self.lines.values(_separated(rest, 5), 6))
            case "cell" if len(self.numbers):
                self.step.cell = self._cell()
            case "forces":
                self.step.table = self._table()
                self.step.is_predicted |= "(ML)" in rest
                if self.step.energies:
                    yield self._finish_step()
            case "energy":
                yield from self._energy(is_predicted=mark[0].startswith("ML"))
            case "end":
                yield from self._end()
            case _:
                self._header(mark, rest)

    def is_unfinished(self) -> bool:
        step = self.step
        is_in_a_step = step.iterations or step.energies or step.table is not None
        return not self.has_ended and bool(is_in_a_step or not self.steps)

    def _settings(self) -> vasp.Incar:
        return vasp.Incar(self.incar | self.tags)

    def _header(self, mark: re.Match[str], rest: str) -> None:
        match mark.lastgroup:
            case "potential" if vasp.element_of_potential(rest):
                self.potentials.append(rest)
            case "potential":
                raise self.lines.error(f"the potential {rest.strip()[:40]!r} names no element")
            case "atoms":
                self.atom_count = int(mark["nions"])
            case "counts":
                self.numbers = self._numbers(rest)
            case "valences" if self.counts:
                self.valences = np.repeat(self.lines.values(_separated(rest, 2), len(self.counts)), self.counts)
            case "tag":  # the first of each counts: the parameters of a response calculation have their own NELM
                tags = self.tags if len(self.numbers) else self.incar
                tags.setdefault(mark["name"], mark["value"])

    def _numbers(self, text: str) -> np.ndarray:
        words = whole(text).split()
        if self.atom_count and any(word.isdecimal() and float(word) > self.atom_count for word in words):
            words = re.findall(r"\d{1,4}?(?=(?:\d{4})*\b)", text[:1000])  # from 1,000 on, counts fill their columns
        self.counts = counts = [self.lines.atom_count(word) for word in words]
        total = self.lines.atom_count(str(sum(counts)))
        # The potentials are listed once together and once more one by one. POTCAR may hold some that are not used.
        listed = bytes(map(vasp.element_of_potential, self.potentials))
        elements, later = listed[: len(counts)], listed[len(counts) :]
        if len(elements) < len(counts) or (later and elements not in later) or self.atom_count not in (0, total):
            raise self.lines.error("the ions per type do not fit the POTCAR lines and the number of ions above")
        return np.repeat(list(elements), counts)

    def _iteration(self, ionic: str, electronic: int) -> Steps:
        if self.step.energies:
            yield self._finish_step()
        if electronic == 1:  # whatever came since the last energy was a response calculation, or the header
            self.step = _Step()
        self.step.is_interleaved |= self.step.ionic not in ("", ionic)
        self.step.ionic, self.step.iterations = ionic, electronic

    def _cell(self) -> np.ndarray:
        cell = np.array([self.lines.values(_separated(self.lines.following(), 9), 3) for _ in range(3)])
        if len(np.unique(cell, axis=0)) < 3:
            raise self.lines.error("two lattice vectors are the same")
        return cell

    def _table(self) -> np.ndarray:
        if not len(self.numbers):
            raise self.lines.error("there are forces, but no line 'ions per type' before them")
        self._expect("--")
        table = self.lines.table(len(self.numbers), 6)
        if len(table) > 1 and (table[1:] == table[:-1]).all(axis=1).any():
            raise self.lines.error("the line of an atom is there twice")
        return table

    def _energy(self, is_predicted: bool) -> Steps:
        if self.step.energies:
            yield self._finish_step()
        self._expect("--")
        free = self.lines.values(self._expect(r"free +energy.*?TOTEN *="), 1)
        extrapolated = self.lines.values(self._expect(r".*?energy\(sigma->0\) *="), 1)
        self.step.energies = {"energy": extrapolated[0], "free_energy": free[0]}
        self.step.is_predicted |= is_predicted
        self.has_energy_last |= self.step.table is not None
        if self.has_energy_last or is_predicted:
            yield self._finish_step()

    def _expect(self, start: str) -> str:
        """Return what follows the pattern `start` in the next line, which must match it."""
        line = self.lines.following().lstrip()
        if found := re.match(start, line):
            return line[found.end() :]
        raise self.lines.error(f"{line.strip()[:40]!r} is out of place") if line.endswith("\n") else UnfinishedStep()

    def _end(self) -> Steps:
        if self.step.energies:
            yield self._finish_step()
        elif not self.steps:
            yield vasp.NO_GROUND_STATE
        self.step, self.has_ended = _Step(), True

    def _finish_step(self) -> RawFrame | NoFrame:
        step, settings = self.step, self._settings()
        self.step, self.steps, self.has_ended = _Step(), self.steps + 1, False
        settings.refuse_delta_mode()
        # Versions that spell the tag in this way may not mark the force field's steps.
        if step.is_predicted or (settings.is_on("ML_FF_LMLFF") and not step.iterations):
            return vasp.FORCE_FIELD_STEP
        if step.is_interleaved:
            raise self.lines.error("the lines of two steps are mixed, as when two jobs write to one file")
        if step.table is None:
            return _NO_POSITIONS
        if step.cell is None:
            raise self.lines.error("the step has no lattice vectors")
        positions, arrays = step.table[:, :3].copy(), {"forces": step.table[:, 3:].copy()}
        info = step.energies | settings.usable_stress(step.stress) | settings.state(self.potentials, self.valences)
        why = settings.why_unconverged(step.iterations, step.changes) or step.verdict
        frame = RawFrame(self.numbers, positions, step.cell, np.ones(3, bool), info, arrays, unconverged=why)
        if settings.is_under_a_field(frame, self.first):
            return vasp.UNDER_A_FIELD
        self.first = self.first or frame
        return frame


def read_outcar(path: str) -> Steps:
    with open_lines(path, _END_OF_STEP) as lines:
        run = _Run(lines)
        for line in map(str.lstrip, lines):
            if not (mark := _MARKS.match(line)):
                continue
            if mark.lastgroup == "version" or (mark.lastgroup == "potential" and len(run.numbers)):
                if len(run.numbers) and run.is_unfinished():
                    yield _STOPPED
                run = _Run(lines)
            yield from run.read(mark, line[mark.end() :])
        if run.is_unfinished():
            raise UnfinishedStep()


def _separated(text: str, decimals: int) -> str:
    """Put a space between two numbers of so many decimals where the second fills its columns."""
    return re.sub(rf"(\.\d{{{decimals}}})(?=\d+\.)", r"\1 ", text)


def _change(text: str) -> float:
    """Read the first number of `-0.9322223E-03 (-0.3573996E-04)`. It is no label, so a garbled one counts as large."""
    try:
        return float(text.partition("(")[0])
    except ValueError:
        return np.inf


FORMAT = Format(
    "outcar",
    "OUTCAR",
    read_outcar,
    names=r"(.+\.)?outcar",
    # What VASP prints to the screen may start with the version too, but lists no potentials.
    content=("", r"\A\s*(vasp\.\d|INCAR:)[\s\S]*\n *POTCAR: "),
    is_output=True,
)
