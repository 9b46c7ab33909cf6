"""Read ORCA's output, and its .engrad files.

ASE's reader misses MP2's gradient, is a line off on a numerical one, takes ghost atoms for real ones, and keeps one
step of a rigid scan or a chain of jobs. dpdata's reads one energy and no gradient.
"""

import re
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from ase import units

from mlip.readers.codes import molecular
from mlip.readers.codes.functionals import functional_among, functional_info
from mlip.readers.codes.molecular import Result, Results, frames_of
from mlip.readers.codes.orca import files
from mlip.readers.codes.scanning import UNCONVERGED, Handler, Scanner
from mlip.readers.lines import Lines, element_of, open_lines, whole
from mlip.readers.raw import Format, NoFrame, RawFrame, Steps, UnfinishedStep

_START = rf"(?m)^ *\* O   R   C   A \*|^CARTESIAN COORDINATES \(ANGSTROEM\)|{files.ENGRAD_START}"
_DUMMIES = ("DA", "X", "XX", "Xx", "-")
_GRADIENT_ROW = re.compile(r"\s*(\d+)[^:]{0,12}:+(.*)", re.DOTALL)
# These keywords say what to do and how hard to try, and not at which level of theory.
_TASK = re.compile(
    r"sp|\w*opt(?:ts|h)?|\w*freq|\w*grad|pal\d+|\w*print\w*|\w*(?:scf|conv)|moread|\w*autostart|[ru]o?(?:ks|hf)|xyzfile"
)
_DISPERSION = {"d2": "D2", "d3zero": "D3", "d30": "D3", "d3": "D3BJ", "d3bj": "D3BJ", "d4": "D4", "nl": "NL"}
_BEYOND_SCF = r"(?:\S+-)?MP2 (?:TOTAL|CORRELATION) ENERGY|E\(CORR\)|E\(TOT\)|CAS-?SCF ITERATIONS"
_SURROUNDINGS = re.compile(r"%\s*pointcharges|\befield\b|qmmm|\bqm/")
_STOPPED = NoFrame("ORCA stopped with an error before they had their results; see the end of the output")
_SEVERAL_STATES = NoFrame("the energy is that of one of several roots, or their mean; compute the wanted state alone")
_NO_WHOLE_GRADIENT = (
    "some forces are not used, since the output has no one whole gradient; "
    "compute single points, and keep their .engrad files"
)


@dataclass(slots=True)
class _Step:
    symbols: list[str] = field(default_factory=list)  # one for each centre, dummies included
    positions: list[list[float]] = field(default_factory=list)
    has_ghosts: bool = False
    is_converged: bool = True
    is_beyond_scf: bool = False
    has_correction: bool = False  # a term for dispersion or the basis set is added after MP2 has printed its gradient
    energy: float | None = None
    excitation: float | None = None  # it is a part of `energy`
    gradients: list[np.ndarray] = field(default_factory=list)
    mp2_gradients: list[np.ndarray] = field(default_factory=list)
    is_constrained: bool = False
    dipoles: list[list[float]] = field(default_factory=list)


@dataclass(frozen=True)
class _Job:
    number: int
    text: str  # its part of the input, in lower case and without comments

    @property
    def keywords(self) -> list[str]:
        return " ".join(re.findall(r"(?m)^ *!(.*)", self.text)).split()

    @property
    def level(self) -> str:
        return " ".join(sorted(word for word in self.keywords if not _TASK.fullmatch(word))) or f"job {self.number}"

    @property
    def functional(self) -> dict[str, str]:
        if re.search(r"\b(?:functional|exchange|scalhfx|dftdopt)\b", self.text):  # a %method block changes it
            return {}
        dispersion = next((_DISPERSION[word] for word in self.keywords if word in _DISPERSION), "")
        return functional_info(functional_among(self.keywords), dispersion)


class _Output(Scanner):
    def __init__(self, lines: Lines, engrad: Path | None) -> None:
        super().__init__(lines)
        self.engrad = engrad
        self.input: list[str] = []
        self.job, self.step = _Job(1, ""), _Step()
        self.state: dict[str, float] = {}
        self.owes_gradient = self.has_ended = False

    def handlers(self) -> dict[str, Handler]:
        return {
            r"\* O   R   C   A \*": self._banner,
            r"\| *\d+>": self._input_line,
            r"\*+END OF INPUT": lambda _: self._begin_job(1),
            r"(?:\$+ +JOB NUMBER|COMPOUND JOB) +(?=\d)": lambda n: self._begin_job(int(re.findall(r"\d{1,9}", n)[0])),
            r"\*+ FINAL ENERGY EVALUATION": self.sets("owes_gradient", False),
            r"CARTESIAN COORDINATES \(ANGSTROEM\)": self._positions,
            r"NO +LB +ZA +FRAG": self._nuclei,
            r"Total Charge +Charge +(?=\.\.)": partial(self._state, "charge"),
            r"Multiplicity +Mult +(?=\.\.)": partial(self._state, "spin"),
            r"\* +SCF CONVERGED AFTER": self.sets("step.is_converged"),
            r"\* +SCF NOT CONVERGED AFTER": self.sets("step.is_converged", False),
            _BEYOND_SCF: self.sets("step.is_beyond_scf"),
            r"(?:Dispersion|gCP|gCP\+\w+) correction +-?\d": self.sets("step.has_correction"),
            r"DE\(CIS\) *=": self.reads("step.excitation", self.number),
            r"FINAL SINGLE POINT ENERGY(?: *\(.*?\))?": self._energy,
            r"CARTESIAN GRADIENT(?: \(NUMERICAL\))?\s*$|The final MP2 gradient": self._gradient,
            r"Total Dipole Moment +:": lambda text: self.step.dipoles.append(self.lines.values(text, 3)),
            r"\*+ORCA TERMINATED NORMALLY|ORCA finished by error|.{0,80}[aA]borting the run": self._end_run,
        }

    def read(self) -> Results:
        yield from self.scan(self.handlers())
        step = self.step
        is_whole = step.energy is not None and (step.gradients or step.mp2_gradients or not self.owes_gradient)
        if not (is_whole or self.has_ended):
            raise UnfinishedStep()
        yield from self._end_step()

    def _banner(self, _: str) -> Results:
        """Start a run, which may have been appended to another."""
        yield from self._end_step()
        self.input, self.has_ended = [], False

    def _input_line(self, text: str) -> Results:
        self.input.append(text.partition("#")[0].strip().lower())
        if "*end of input*" in self.input[-1]:
            yield from self._begin_job(1)

    def _begin_job(self, number: int) -> Results:
        yield from self._end_step()
        text = "\n".join(self.input)
        parts = re.split(r"\bnew_?step\b", text)[1:] or text.split("$new_job")
        self.job = _Job(number, parts[number - 1] if 0 < number <= len(parts) else "")
        self.owes_gradient = any(re.fullmatch(r"\w*opt(?:ts|h)?|\w*grad", word) for word in self.job.keywords)
        if state := files.STATE.search(self.job.text):  # methods such as xTB do not print it
            self.state = {"charge": float(state[1]), "spin": float(state[2])}

    def _positions(self, _: str) -> Results:
        yield from self._end_step()
        self.lines.following()
        while len(words := (line := self.lines.following()).split()) >= 4 and "." in words[-1]:
            self.step.symbols.append("".join(words[:-3]))
            self.step.positions.append(self.lines.values(line.split(None, len(words) - 3)[-1], 3))
        self.held = whole(line)

    def _nuclei(self, _: str) -> None:
        """Read the structure again, with the nuclear charges. Only these tell a ghost from an atom."""
        rows = []
        while (words := (line := self.lines.following()).split())[0].isdecimal() and len(words) > 5:
            rows.append(words)
        self.held, elements = whole(line), list(map(element_of, self.step.symbols))
        nuclei = [element_of(words[1]) if words[2].strip("0.") else None for words in rows]
        pairs = list(zip(elements, nuclei, strict=False))
        if elements and (len(elements) != len(nuclei) or any(nucleus not in (None, one) for one, nucleus in pairs)):
            raise self.lines.error("the structure in Å and that in atomic units have different atoms")
        self.step.has_ghosts = any(element and nucleus is None for element, nucleus in pairs)

    def _state(self, key: str, text: str) -> None:
        self.state = self.state | {key: self.number(text.rpartition("..")[2])}

    def _energy(self, text: str) -> Results:
        energy = self.number(text)
        if self.step.energy not in (None, energy):  # a second calculation, at positions that are not printed
            yield from self._end_step()
        self.step.energy = energy
        self.step.is_converged &= "not fully converged" not in self.line

    def _gradient(self, _rest: str) -> None:
        rows: list[list[float]] = []
        is_mp2 = "MP2" in self.line
        line = self.lines.following()
        for _ in range(4):  # a rule, and perhaps a warning
            if not _GRADIENT_ROW.match(line):
                self.step.is_constrained |= "CONSTRAINED" in line
                line = self.lines.following()
        while row := _GRADIENT_ROW.match(line):
            if int(row[1][:9]) != len(rows) + (0 if is_mp2 else 1):
                raise self.lines.error("an atom of the gradient is missing or repeated")
            rows.append(self.lines.values(row[2], 3))
            line = self.lines.following()
        self.held = whole(line)
        if self.step.symbols:
            (self.step.mp2_gradients if is_mp2 else self.step.gradients).append(self._on_atoms(rows))

    def _on_atoms(self, rows: list[list[float]]) -> np.ndarray:
        is_atom = np.array([symbol not in _DUMMIES for symbol in self.step.symbols])
        if len(rows) not in (len(is_atom), is_atom.sum()) and _why_unusable(self.job, self.step) is None:
            raise self.lines.error(f"the gradient has {len(rows)} atoms, but the structure has {is_atom.sum()}")
        return np.array(rows)[is_atom] if len(rows) == len(is_atom) else np.array(rows)

    def _end_run(self, _: str) -> Results:
        if "NORMALLY" not in self.line and self.step.symbols and self.step.energy is None:
            yield _STOPPED
        yield from self._end_step()
        self.has_ended = True

    def _end_step(self) -> Results:
        step, self.step = self.step, _Step()
        if step.energy is None:
            return
        if unusable := _why_unusable(self.job, step):
            yield unusable
            return
        # After a relaxation, the .engrad may have the gradient of the structure before the last.
        is_single_point = "engrad" in self.job.keywords and not any("opt" in word for word in self.job.keywords)
        if is_single_point and not step.gradients and (gradient := _gradient_in(self.engrad, step)) is not None:
            step.gradients, step.mp2_gradients = [gradient], []
        yield _result(self.job, step, step.energy, self.state)


def read_orca(path: str, head_by: str) -> Steps:
    if files.is_engrad(Path(path)):
        yield files.read_engrad(Path(path))
        return
    with open_lines(path, "COORDINATES") as lines:
        yield from frames_of(_Output(lines, files.engrad_of(Path(path))).read(), head_by)


def _why_unusable(job: _Job, step: _Step) -> NoFrame | None:
    if not step.symbols:
        return molecular.NO_POSITIONS
    if _SURROUNDINGS.search(job.text) or any(symbol == "Q" or ">" in symbol for symbol in step.symbols):
        return molecular.SURROUNDINGS
    if step.has_ghosts or any(":" in symbol for symbol in step.symbols):
        return molecular.GHOSTS
    has_roots = re.search(r"\bnroots[ =]+(?![ =]|1\s*$|1\s+[a-z])", job.text, re.MULTILINE)
    return _SEVERAL_STATES if has_roots and not re.search(r"% *(?:tddft|cis)\b", job.text) else None


def _atoms(step: _Step) -> tuple[np.ndarray, np.ndarray]:
    is_atom = [symbol not in _DUMMIES for symbol in step.symbols]
    return np.array(list(map(element_of, step.symbols)))[is_atom], np.array(step.positions)[is_atom]


def _gradient_in(engrad: Path | None, step: _Step) -> np.ndarray | None:
    """Return the gradient in the .engrad file, or None if the file is from another step or run."""
    frame, (_, positions) = files.read_engrad(engrad) if engrad else None, _atoms(step)
    if not isinstance(frame, RawFrame) or frame.positions.shape != positions.shape:
        return None
    is_in_place = np.abs(frame.positions * units.Bohr - positions).max() < molecular.SAME_PLACE
    return -frame.arrays["forces"] if is_in_place and abs(frame.info["energy"] - step.energy) < 1e-7 else None


def _result(job: _Job, step: _Step, energy: float, state: dict[str, float]) -> Result:
    has_gradient = bool(step.gradients or step.mp2_gradients)
    totals = step.gradients + ([] if step.has_correction else step.mp2_gradients)
    is_clear = bool(totals) and all(np.allclose(totals[0], one, rtol=0, atol=1e-6, equal_nan=True) for one in totals)
    arrays = {"forces": -totals[0] / units.Bohr} if is_clear else {}
    if is_clear and step.is_constrained:
        arrays["move_mask"] = totals[0].any(axis=1)
    level = job.level
    if step.excitation is not None and has_gradient:
        level += " excited state"
    elif step.excitation is not None:  # without a gradient, the excited states are a spectrum of the ground state
        energy -= step.excitation
    info: dict[str, float | str | np.ndarray] = {**state, **job.functional, "energy": energy}
    if re.search("brokensym|flipspin", job.text):  # the multiplicity is that of the high-spin start
        info.pop("spin", None)
    elif len(step.dipoles) == 1 and not step.is_beyond_scf and step.excitation is None:  # else its density is unclear
        info["dipole"] = np.array(step.dipoles[0]) * units.Bohr
    why = "" if step.is_converged else UNCONVERGED
    cell, pbc = np.zeros((3, 3)), np.zeros(3, bool)
    lost = _NO_WHOLE_GRADIENT if has_gradient and not is_clear else ""
    frame = RawFrame(*_atoms(step), cell, pbc, info, arrays, ("Hartree", "Angstrom"), unconverged=why, lost=lost)
    return Result(frame, job.number, level)


FORMAT = Format(
    "orca",
    "ORCA output and .engrad",
    read_orca,
    names=r".+\.engrad",
    content=(molecular.NOT_PROSE, _START),
    objection=files.why_not_a_run,
    companions=files.side_files,
    is_output=True,
    settings=("head_by",),
)
