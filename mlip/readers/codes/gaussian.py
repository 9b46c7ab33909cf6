"""Read Gaussian's log.

ASE's reader stops after the first job, and pairs the forces with the standard orientation if no other is printed.
dpdata's takes the SCF energy whatever the method. Neither sees an SCF cycle that failed.
"""

import re
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from ase import units

from mlip.readers.codes import molecular
from mlip.readers.codes.functionals import functional_among, functional_info
from mlip.readers.codes.molecular import SURROUNDINGS, Result, Results, frames_of, rotation
from mlip.readers.codes.scanning import UNCONVERGED, Handler, Scanner
from mlip.readers.lines import Lines, open_lines
from mlip.readers.raw import Format, NoFrame, RawFrame, Steps, UnfinishedStep

# These stand in the place of an atomic number.
_PROBE, _DUMMY, _CELL_VECTOR = 0, -1, -2
_GHOST_TYPE = 1000
_NET_FORCE = 1e-5  # Hartree/Bohr, beyond rounding
_ROW = re.compile(r"((?:\s*-?\d+(?=\s))+)(.*)", re.DOTALL)  # whole numbers, then x, y and z
_INPUT_ATOM = re.compile(r"\s*\S+?(?:[\s,]+-?\d)?" + 3 * r"[\s,]+(-?\d+\.\d*)" + r"\s*")

# Methods beyond SCF are in the order in which they build on each other, with their route keyword and energy line.
_METHODS = {
    "double hybrid": (r"(?:b|mpw)2plyp|dsd-?pbep86|pbe0-?dh|pbe-?qidh", r"E2\(.+\) *=.* E\(.+\) *="),
    "MP2": (r"mp2", r"E2 *=.* EUMP2 *=|E\(2\) *=.* E\(MP2\) *="),
    "MP3": (r"mp3", r"E3 *=.* EUMP3 *=|E\(3\) *=.* E\(MP3\) *="),
    "MP4": (r"mp4", r"E4\(S?DQ\) *=.* UMP4\(S?DQ\) *="),
    "MP4(SDTQ)": (r"mp4(?:sdtq)?(?![\w(=])", r"E4\(SDTQ\) *=.* UMP4\(SDTQ\) *="),
    "CC or CI": (r"(?:cc|q?ci)s?d\b", r"(?:DE\(C\w+\) *=|Wavefunction amplitudes).* E\((?i:corr|ci)\) *="),
    "triples": (r"(?:cc|qci)sd[(=-]t\b", r"(?:CC|QCI)SD\(T\)= "),
}
_NO_ANALYTIC_FORCES = ("MP4(SDTQ)", "triples")

_SEVERAL_PARTS = "its energy is put together from several calculations (ONIOM, counterpoise or a guess from fragments)"
_UNUSABLE_ROUTES = {
    r"oniom|ircmax|\bcounter|fragment": NoFrame(f"{_SEVERAL_PARTS}; compute the whole structure with one method"),
    r"\b(?:r|u|ro)?(?:cas(?:scf)?|gvb|bd|mp5|sac-?ci|eom\w*)\b|cis\(d\)|externaliteration": NoFrame(
        "the energy of its method is not read; convert the results to extended XYZ"
    ),
    r"(?<![=(,])\b(?:charge|field)\b": SURROUNDINGS,
}
_STOPPED = NoFrame("Gaussian stopped with an error before they had their results; see the end of the log")
_UNKNOWN_AXES = (
    "some forces are not used, since they are in the input orientation, which is not printed; "
    "run with Geom=PrintInputOrient or NoSymm"
)
_NUMERICAL = "numerical forces are not used, since they follow displaced structures; convert them to extended XYZ"


@dataclass(frozen=True)
class _Table:
    """A table holds positions in Å, or forces in Hartree/Bohr."""

    numbers: np.ndarray  # [atoms]
    vectors: np.ndarray  # [atoms, 3]
    cell_vectors: np.ndarray  # [0 to 3, 3]
    probes: int  # bare Bq centres, as for NMR shieldings in empty space
    has_ghosts: bool


@dataclass(slots=True)
class _Job:
    number: int = 0
    route: str = ""  # in lower case
    basis: str = ""
    dispersion: str = ""
    state: dict[str, float] = field(default_factory=dict)
    is_in_input: bool = False  # the log is between the charge and the first structure
    input_positions: list[list[float]] = field(default_factory=list)
    unusable: NoFrame | None = None
    has_frozen_atoms: bool = False
    has_ended: bool = False

    @property
    def awaits_title(self) -> bool:
        """Return whether the title comes next. It is printed as a route is, and may look like one."""
        return bool(self.route) and not (self.state or self.has_ended)


@dataclass(slots=True)
class _Step:
    original: _Table | None = None  # the input orientation, which is that of the forces
    standard: _Table | None = None  # the standard orientation, which is that of the dipole unless symmetry is off
    is_symmetry_off: bool = False
    has_begun: bool = False  # false for the structure that is repeated at the end of a relaxation
    is_failing: bool = False  # the next SCF energy is not converged
    is_converged: bool = True
    scf_method: str = ""
    energies: dict[str, float] = field(default_factory=dict)  # by method, in the order of the log
    excited_energy: float | None = None
    dipole: np.ndarray | None = None  # e·Å
    forces: _Table | None = None
    standard_forces: _Table | None = None  # printed only on request
    unusable: NoFrame | None = None


class _Log(Scanner):
    def __init__(self, lines: Lines) -> None:
        super().__init__(lines)
        self.job, self.step = _Job(), _Step()

    def handlers(self) -> dict[str, Handler]:
        return {
            r"(?=#)": self._route,
            r"Link1: +Proceeding": self._next_job,
            r"Charge *=(?= *-?\d+ +Multiplicity *=)": self._state,
            r"(?:Input|Z-Matrix) orientation:": self._input_orientation,
            r"Standard orientation:": self._standard_orientation,
            r"Symmetry turned off": self.sets("step.is_symmetry_off"),
            r"Standard basis:": self.reads("job.basis", lambda text: "".join(text.split()[:1])),
            r"General basis read from cards": self.sets("job.basis", "Gen"),
            r"nuclear repulsion energy": self._begin,
            r"NAtoms=(?= *\d+ NActive=)": self._check_atoms,
            r"The following finite field|Background charge distribution": self.sets("step.unusable", SURROUNDINGS),
            r">+ Convergence criterion not met": self._scf_failure,
            r"(?=SCF Done:|Energy=.* NIter=|Recovered energy=)": self._scf_energy,
            **{line: partial(self._later_energy, method) for method, (_, line) in _METHODS.items()},
            r"Total Energy, E\([^=]*=?": self.reads("step.excited_energy", self.number),
            r"Dipole moment \(.*Debye\):": self._dipole,
            r"Forces in standard orientation:": self.reads("step.standard_forces", lambda _: _table(self.lines, 4)),
            r"Center +Atomic +Forces \(Hartrees/Bohr\)": self._forces,
            r"Original coordinates restored": lambda _: self._end_step(),
            r"(?=(?:Normal|Error) termination)": self._end_job,
            r"": self._other_line,
        }

    def read(self) -> Results:
        yield from self.scan(self.handlers())
        step = self.step
        if not self.job.has_ended and (step.has_begun or step.original or step.standard or not self.job.basis):
            raise UnfinishedStep()

    def _route(self, text: str) -> Results:
        if not _is_rule(self.line_before) or self.job.awaits_title:
            return self._other_line(text)
        if self.step.has_begun:  # another log was appended to one that was cut short
            yield _STOPPED
        line, parts = self.line, []
        while not _is_rule(line):
            parts.append(line.rstrip("\n")[1:71])  # it is wrapped in the middle of words
            line = self.lines.following()
        route = "".join(parts).lower()
        unusable = next((why for words, why in _UNUSABLE_ROUTES.items() if re.search(words, route)), None)
        # The frequencies that follow a relaxation take its dispersion correction from the checkpoint file.
        asked = re.search(r"\bem\w*[=(]+g(d\w+)", route)
        dispersion = asked[1].upper() if asked else self.job.dispersion if "genchk" in route else ""
        self.job, self.step = _Job(self.job.number + 1, route, self.job.basis, dispersion, unusable=unusable), _Step()

    def _next_job(self, _: str) -> Results:
        """Start a job that Gaussian adds by itself, as for G4. It need not print a route."""
        yield from self._end_step()
        self.job = _Job(self.job.number + 1, basis=self.job.basis, unusable=self.job.unusable)

    def _state(self, text: str) -> None:
        if not self.job.state:  # later ones are those of fragments
            charge, spin = map(self.number, text.split("=")[:2])
            self.job.state, self.job.is_in_input = {"charge": charge, "spin": spin}, True

    def _other_line(self, text: str) -> None:
        if self.job.is_in_input and re.match(r"\w+-bq\b", text, re.IGNORECASE):
            self.job.unusable = molecular.GHOSTS
        elif self.job.is_in_input and (atom := _INPUT_ATOM.fullmatch(text[:200])):
            self.job.input_positions.append([float(value) for value in atom.groups()])
            self.job.has_frozen_atoms |= re.match(r"\S+?[\s,]+-1[\s,]", text) is not None

    def _input_orientation(self, _: str) -> Results:
        yield from self._end_step()
        self.step.original, self.job.is_in_input = _table(self.lines, heading_lines=4), False

    def _standard_orientation(self, _: str) -> Results:
        if self.step.energies or self.step.standard:
            yield from self._end_step()
        self.step.standard, self.job.is_in_input = _table(self.lines, heading_lines=4), False

    def _begin(self, _: str) -> Results:
        if self.step.energies:  # a second calculation, at positions that are not printed
            yield from self._end_step()
        self.step.has_begun = True

    def _check_atoms(self, text: str) -> None:
        count, table = self.number(text), self.step.original or self.step.standard
        if table and not self.job.unusable and count not in (len(table.numbers), len(table.numbers) + table.probes):
            raise self.lines.error(f"there are {count:g} atoms, but the structure above has {len(table.numbers)}")

    def _scf_failure(self, _: str) -> None:
        self.step.is_failing, self.step.is_converged = True, False

    def _scf_energy(self, text: str) -> None:
        """Take an SCF energy. A later one replaces it, as when a quadratic cycle follows one that failed."""
        step, method = self.step, re.search(r"E\((?:RO|R|U)?(.*)\)", text)
        step.energies = {"SCF": self.number(text.partition("=")[2])}
        step.scf_method = method[1] if method else ""
        step.has_begun, step.is_converged, step.is_failing = True, not step.is_failing, False

    def _later_energy(self, method: str, text: str) -> None:
        self.step.energies[method] = self.number(text)

    def _dipole(self, _: str) -> None:
        values = re.sub(r"(?:[XYZ]|Tot)=", " ", self.lines.following())
        self.step.dipole = np.array(self.lines.values(values, 4)[:3]) * units.Debye

    def _forces(self, _: str) -> Results:
        forces, table = _table(self.lines, heading_lines=2), self.step.original or self.step.standard
        if table and not self.job.unusable and not np.array_equal(forces.numbers, table.numbers):
            raise self.lines.error("the forces are not on the atoms of the structure above")
        self.step.forces, self.step.has_begun = forces, True
        yield from self._end_step()

    def _end_job(self, text: str) -> Results:
        if text.startswith("Error") and self.step.is_converged and self.step.has_begun:
            self.step.unusable = _STOPPED
        yield from self._end_step()
        self.job.has_ended = True

    def _end_step(self) -> Results:
        if self.step.has_begun:
            yield _result(self.job, self.step)
            self.job.input_positions = []  # the atoms move on
        self.step = _Step()


def read_gaussian(path: str, head_by: str) -> Steps:
    with open_lines(path, "orientation:") as lines:
        yield from frames_of(_Log(lines).read(), head_by)


def _is_rule(line: str) -> bool:
    return set(line.strip()) == {"-"}


def _table(lines: Lines, heading_lines: int) -> _Table:
    for _ in range(heading_lines):
        line = lines.following()
    if not _is_rule(line):
        raise lines.error("the heading of a table is not whole")
    numbers, vectors, has_ghosts = [], [], False
    while not _is_rule(line := lines.following()):
        row = _ROW.match(line)
        vectors.append(lines.values(row[2] if row else line, 3))
        labels = [int(word[:9]) for word in row[1].split()] if row else []  # centre, atomic number, type
        if labels and min(labels[:2]) in (_DUMMY, _CELL_VECTOR):  # these may have no centre
            numbers.append(min(labels[:2]))
        elif len(labels) < 2 or not _is_in_turn(labels[0], numbers):
            raise lines.error(f"expected the next atom of a table but found {line.strip()[:80]!r}")
        else:
            numbers.append(labels[1])
            has_ghosts |= labels[2:] == [_GHOST_TYPE]
    kinds, rows = np.array(numbers, int), np.array(vectors).reshape(-1, 3)
    if not (kinds > 0).any() or (kinds == _CELL_VECTOR).sum() > 3:
        raise lines.error("the table has no atoms, or more than three translation vectors")
    return _Table(kinds[kinds > 0], rows[kinds > 0], rows[kinds == _CELL_VECTOR], numbers.count(_PROBE), has_ghosts)


def _is_in_turn(centre: int, earlier: list[int]) -> bool:
    """Return whether `centre` is the next number in the table. Versions differ in whether they count dummy atoms."""
    return centre == len(earlier) + 1 or centre == sum(number >= 0 for number in earlier) + 1


def _result(job: _Job, step: _Step) -> Result | NoFrame:
    table = step.original or step.standard
    if unusable := job.unusable or step.unusable:
        return unusable
    if table is None:
        return molecular.NO_POSITIONS
    if table.has_ghosts:
        return molecular.GHOSTS
    if not _has_energy_of_route(job.route, step):
        return molecular.NO_ENERGY
    method, energy = list(step.energies.items())[-1]
    # Without forces, the excited states are a spectrum of the ground state.
    if step.forces and step.excited_energy is not None:
        method, energy = "excited state", step.excited_energy
    positions, forces = _in_one_orientation(job, step, table)
    info: dict[str, Any] = job.state | {"energy": energy} | (_dipole(step, positions) if method == "SCF" else {})
    info |= _functional(job, step, method)
    arrays, lost = {}, ""
    if step.forces:
        lost = _UNKNOWN_AXES if forces is None else _NUMERICAL if method in _NO_ANALYTIC_FORCES else ""
        arrays = {} if lost or forces is None else _force_arrays(job, forces.vectors)
    periodic = len(table.cell_vectors)
    cell, pbc = np.pad(table.cell_vectors, ((0, 3 - periodic), (0, 0))), np.arange(3) < periodic
    why = _why_unconverged(job.route, step)
    frame = RawFrame(
        table.numbers, positions, cell, pbc, info, arrays, ("Hartree", "Angstrom"), unconverged=why, lost=lost
    )
    level = f"{step.scf_method}/{job.basis}" + ("" if method == "SCF" else f" {method}")
    return Result(frame, job.number, level)


def _functional(job: _Job, step: _Step, method: str) -> dict[str, str]:
    if method == "SCF":
        return functional_info(step.scf_method, job.dispersion)
    keywords = (re.sub(r"^(?:ro|r|u)|=.*", "", word) for word in re.split(r"[\s/#]", job.route))
    return {} if method == "excited state" else functional_info(functional_among(keywords), job.dispersion)


def _force_arrays(job: _Job, forces: np.ndarray) -> dict[str, np.ndarray]:
    """Return the forces and any move mask. Frozen atoms have zero forces, and show in the input or in a net force."""
    is_free = np.abs(forces).max(axis=1) != 0
    is_frozen_in_part = job.has_frozen_atoms or np.abs(forces.sum(axis=0)).max() > _NET_FORCE
    return {"forces": forces / units.Bohr} | ({"move_mask": is_free} if is_frozen_in_part and not is_free.all() else {})


def _has_energy_of_route(route: str, step: _Step) -> bool:
    """Return whether the route's method gave its energy, lest a lower method's go with the higher one's forces."""
    route = route.rpartition("//")[2]  # in MP2/A//HF/B, the first job relaxes with HF
    asked = [method for method, (words, _) in _METHODS.items() if re.search(rf"\b(?:r|u|ro)?(?:{words})", route)]
    if step.forces and step.excited_energy is None and re.search(r"\b[ru]?(?:tda?|cis)\b", route):
        return False
    return bool(step.energies) and all(method in step.energies for method in asked[-1:])


def _in_one_orientation(job: _Job, step: _Step, table: _Table) -> tuple[np.ndarray, _Table | None]:
    """Return the positions, and the forces if they are known along the same axes."""
    if step.original or not step.forces:
        return table.vectors, step.forces
    # Beyond 50 atoms the input orientation is not printed, but a job's first structure is in the echo of its input.
    echo = np.array(job.input_positions).reshape(-1, 3)
    if len(table.cell_vectors) or (turn := rotation(table.vectors, echo)) is None:
        return table.vectors, step.standard_forces
    return (table.vectors - table.vectors.mean(axis=0)) @ turn + echo.mean(axis=0), step.forces


def _dipole(step: _Step, positions: np.ndarray) -> dict[str, np.ndarray]:
    turn = rotation(step.standard.vectors, positions) if step.standard else np.eye(3) if step.is_symmetry_off else None
    if step.dipole is None or turn is None or step.excited_energy is not None:  # it may be the excited state's
        return {}
    return {"dipole": step.dipole @ turn}


def _why_unconverged(route: str, step: _Step) -> str:
    if "admp" in route and "fullscf" not in route:
        return "ADMP without FullSCF propagates the density and does not converge it"
    return "" if step.is_converged else UNCONVERGED


FORMAT = Format(
    "gaussian",
    "Gaussian logs",
    read_gaussian,
    content=(molecular.NOT_PROSE, r"(?m)^ ?(?:Entering Gaussian System|Entering Link 1 = |Gaussian \d\d: .*G\d\dRev)"),
    is_output=True,
    settings=("head_by",),
)
