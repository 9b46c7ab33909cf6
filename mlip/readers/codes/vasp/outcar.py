"""Read VASP's OUTCAR.

ASE's parser takes force-field steps and unconverged ones for labels. It fails on steps without positions, on further
columns, and on versions that print the energy before the forces.
"""

import re
from dataclasses import dataclass, field

import numpy as np

from mlip.readers.codes.scanning import Handler, Scanner
from mlip.readers.codes.vasp import common as vasp
from mlip.readers.lines import Lines, open_lines, whole
from mlip.readers.raw import Format, NoFrame, RawFrame, Steps, UnfinishedStep

_END_OF_STEP = "FREE ENERGIE OF THE ION-ELECTRON SYSTEM"
_TAGS = (
    "NELM|EDIFF|ICHARG|I?ALGO|ISIF|LCALCEPS|ML_(?:FF_)?LMLFF|ML_MODE|NELECT|GGA|XC|LHFCALC|AEXX|HFSCREEN"
    r"|METAGGA(?! *= *[TF]\s)"  # an older switch has the same name
)
_NO_POSITIONS = NoFrame("VASP printed no positions for them, as with NWRITE = 0; the run's vasprun.xml has every step")
_STOPPED = NoFrame("a run stopped in them, before the next run in the same file began")


@dataclass(slots=True)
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


class _Outcar(Scanner):
    """This follows one run of VASP at a time. A file holds several where a job script appended them."""

    def __init__(self, lines: Lines) -> None:
        super().__init__(lines)
        self._forget_run()

    def _forget_run(self) -> None:
        self.potentials: list[str] = []  # the title in each POTCAR line
        self.counts: list[int] = []  # the atoms of each type
        self.atoms = 0
        self.numbers = np.zeros(0, int)
        self.valences = np.array([np.nan])  # [atoms], once they are known
        self.incar: dict[str, str] = {}  # VASP 6 echoes it first
        self.tags: dict[str, str] = {}
        self.step = _Step()
        self.steps = 0
        self.first: RawFrame | None = None
        self.has_energy_last = False  # versions up to 5.2.2 print the energy before the forces
        self.has_ended = False

    def handlers(self) -> dict[str, Handler]:
        return {
            r"-+ Iteration *(?=[\d*]+ *\( *\d{1,9}\))": self._iteration,
            r"total energy-change[^:]*:": self.reads("step.changes", lambda n: [*self.step.changes[-1:], _change(n)]),
            r"-+ aborting loop EDIFF was not reached": self._not_reached,
            r"hard stop encountered": self.sets("step.verdict", "LABORT stopped the SCF cycle before it converged"),
            r"in kB": self.reads("step.stress", lambda n: vasp.stress_from_row(self.lines.values(_separated(n, 5), 6))),
            r"direct lattice vectors": self._cell,
            r"POSITION +TOTAL-FORCE": self._forces,
            _END_OF_STEP: lambda _: self._energy(is_predicted=False),
            f"ML {_END_OF_STEP}": lambda _: self._energy(is_predicted=True),
            r"vasp\.\d": lambda _: self._start_run(),
            r"POTCAR:": self._potential,
            r"ions per type *=": self.reads("numbers", self._numbers),
            r"ZVAL *=": self._valences,
            rf"(?=(?:{_TAGS}) *= *[^\s;])": self._tag,
            r"number of dos.*NIONS *= *(?=\d)": self.reads("atoms", lambda n: int(re.findall(r"\d{1,9}", n)[0])),
            r"General timing and accounting": self._end,
        }

    def _start_run(self) -> Steps:
        if len(self.numbers) and self.is_unfinished():
            yield _STOPPED
        self._forget_run()

    def _potential(self, title: str) -> Steps:
        if len(self.numbers):
            yield from self._start_run()
        if not vasp.element_of_potential(title):
            raise self.lines.error(f"the potential {title.strip()[:40]!r} names no element")
        self.potentials.append(title)

    def _valences(self, text: str) -> None:
        if self.counts:
            self.valences = np.repeat(self.lines.values(_separated(text, 2), len(self.counts)), self.counts)

    def _tag(self, text: str) -> None:
        """Take a tag, unless it is known: the parameters of a response calculation have their own NELM."""
        (self.tags if len(self.numbers) else self.incar).setdefault(*re.findall(r"(\w+) *= *([^\s;]+)", text)[0])

    def _not_reached(self, _: str) -> None:
        if self._settings().number("EDIFF") != 0:
            self.step.verdict = vasp.RAN_INTO_NELM

    def is_unfinished(self) -> bool:
        step = self.step
        is_in_a_step = step.iterations or step.energies or step.table is not None
        return not self.has_ended and bool(is_in_a_step or not self.steps)

    def _settings(self) -> vasp.Incar:
        return vasp.Incar(self.incar | self.tags)

    def _numbers(self, text: str) -> np.ndarray:
        words = whole(text).split()
        if self.atoms and any(word.isdecimal() and float(word) > self.atoms for word in words):
            words = re.findall(r"\d{1,4}?(?=(?:\d{4})*\b)", text[:1000])  # from 1,000 on, counts fill their columns
        self.counts = counts = [self.lines.atom_count(word) for word in words]
        total = self.lines.atom_count(str(sum(counts)))
        # The potentials are listed once together and once more one by one. POTCAR may hold some that are not used.
        listed = bytes(map(vasp.element_of_potential, self.potentials))
        elements, later = listed[: len(counts)], listed[len(counts) :]
        if len(elements) < len(counts) or (later and elements not in later) or self.atoms not in (0, total):
            raise self.lines.error("the ions per type do not fit the POTCAR lines and the number of ions above")
        return np.repeat(list(elements), counts)

    def _iteration(self, text: str) -> Steps:
        ionic, electronic = re.findall(r"[\d*]+", text)[:2]
        yield from self._end_step()
        if int(electronic) == 1:  # whatever came since the last energy was a response calculation, or the header
            self.step = _Step()
        self.step.is_interleaved |= self.step.ionic not in ("", ionic)
        self.step.ionic, self.step.iterations = ionic, int(electronic)

    def _cell(self, _: str) -> None:
        if len(self.numbers):
            self.step.cell = np.array([self.lines.values(_separated(self.lines.following(), 9), 3) for _ in range(3)])
            if len(np.unique(self.step.cell, axis=0)) < 3:
                raise self.lines.error("two lattice vectors are the same")

    def _forces(self, text: str) -> Steps:
        if not len(self.numbers):
            raise self.lines.error("there are forces, but no line 'ions per type' before them")
        self._expect("--")
        table = self.lines.table(len(self.numbers), 6)
        if len(table) > 1 and (table[1:] == table[:-1]).all(axis=1).any():
            raise self.lines.error("the line of an atom is there twice")
        self.step.table = table
        self.step.is_predicted |= "(ML)" in text
        yield from self._end_step()

    def _energy(self, is_predicted: bool) -> Steps:
        yield from self._end_step()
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

    def _end(self, _: str) -> Steps:
        yield from self._end_step()
        if not self.steps:
            yield vasp.NO_GROUND_STATE
        self.step, self.has_ended = _Step(), True

    def _end_step(self) -> Steps:
        if self.step.energies:
            yield self._finish_step()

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
        outcar = _Outcar(lines)
        yield from outcar.scan(outcar.handlers())
        if outcar.is_unfinished():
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
