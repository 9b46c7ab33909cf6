"""Read the running_*.log of ABACUS, with the MD_dump beside it.

dpdata's reader needs the run's INPUT and STRU in the folder above, and pairs the steps of the log and the dump by
counting them, which goes wrong after a restart.
"""

import re
from collections.abc import Generator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from ase import units

from mlip.core.errors import UserError
from mlip.readers.codes import scanning
from mlip.readers.codes.abacus.dump import Dump
from mlip.readers.codes.functionals import functional_info
from mlip.readers.codes.scanning import UNCONVERGED, Handler, OutputRun, RunScanner, Step, beside
from mlip.readers.compression import plain_name
from mlip.readers.lines import Lines, open_lines
from mlip.readers.raw import Format, NoFrame, RawFrame, Steps, UnfinishedStep

NO_SCF = NoFrame("the run is not self-consistent; use the output of the SCF run")
FORCE_FIELD = NoFrame("the energies are those of a force field; compute the structures with DFT")
NO_STRUCTURE = NoFrame("ABACUS did not print the structure of the step; relax with relax_method cg or bfgs")
NOT_DUMPED = NoFrame("the step is not in an MD_dump beside the log; keep that file, and set md_dumpfreq 1")
NO_LOG = NoFrame("an MD_dump has no energies; put the running_md.log of its run beside it")
NO_CHARGE = NoFrame("the run sets nelec, and its log does not say to what; keep the INPUT that ABACUS wrote beside it")

_DISPERSION = {"none": "", "d2": "D2", "d3_0": "D3", "d3_bj": "D3BJ"}
_FORCE_FIELD_SOLVER = r"(?:The esolver type has been set to :|#ENERGY SOLVER#) +(?:dp|lj|nep)"
_FIRST_COLUMN = r"[A-Za-z]\S* +(?=(?:[-+]?(?:\d|nan)\S* +){2})"  # an atom's label, with numbers after it


@dataclass(slots=True)
class _Run(OutputRun):
    counts: list[int] = field(default_factory=list)  # the atoms of each type
    valences: list[float] = field(default_factory=list)  # the valence of each type
    is_nelec_set: bool = False  # the log then does not count the electrons
    occupations: float = 0.0  # summed over the last table of bands
    extra_electrons: float = 0.0  # nelec_delta
    lattice_constant: float | None = None  # Bohr
    lattice: np.ndarray | None = None  # in units of the lattice constant
    lattice_line: int = 0
    numbers: np.ndarray | None = None
    coordinates: np.ndarray | None = None
    is_direct: bool = False
    md_step: int | None = None  # the step's number as the dump counts it


class _Log(RunScanner):
    run: _Run

    def __init__(self, lines: Lines, dump_path: Path | None, settings: dict[str, str]) -> None:
        super().__init__(lines)
        self.dump_path, self.settings = dump_path, settings
        self.nelec = float(settings.get("nelec", 0))  # 0 for a neutral cell
        self.dump: Dump | None = None

    def handlers(self) -> dict[str, Handler]:
        return {
            r"READING GENERAL INFORMATION": self.start_run,
            r"Finish +Time|!FINAL_ETOT_IS": self.sets("run.has_ended"),
            _FORCE_FIELD_SOLVER: self.sets("run.objection", FORCE_FIELD),
            r"NONSELF-CONSISTENT": self.sets("run.objection", NO_SCF),
            r"[Ll]attice constant \(Bohr\) =": self.reads("run.lattice_constant", self.number),
            r"TOTAL ATOM NUMBER =": self.reads("run.atoms", self.atom_count),
            r"[Nn]umber of atoms? for this type =": lambda text: self.run.counts.append(self.atom_count(text)),
            r"[Vv]alence electrons =": lambda text: self.run.valences.append(self.number(text)),
            r"SETUP (?:THE )?ELECTRONS? NUMBER": self.sets("run.is_nelec_set"),
            r"[Tt]otal electron number of element": self.sets("run.is_nelec_set", False),
            r"STATE ENERGY\(eV\) AND OCCUPATIONS": self.sets("run.occupations", 0.0),
            r"\d+/\d+ kpoint \(Cartesian\)": self._occupations,
            r"nelec_delta is NOT zero[^=]*=": self.reads("run.extra_electrons", self.number),
            r"[Ee]xchange-correlation functional =": self.reads("run.functional", str),
            r"DIRECT COORDINATES": lambda _: self._coordinates(is_direct=True),
            r"CARTESIAN COORDINATES": lambda _: self._coordinates(is_direct=False),
            r"Lattice vectors: \(Cartesian": self._lattice,
            r"Reciprocal vectors: \(Cartesian": self._check_lattice,
            r"STEP OF MOLECULAR DYNAMICS(?= ?:)": self._md_step,
            r"E_KohnSham +\S+|(?:\S+ )?final etot is|#TOTAL ENERGY#": self._energy,
            r"charge density convergence is achieved|#SCF IS CONVERGED#": lambda _: self._scf_end(""),
            r"\W*(?i:convergence has not been achieved|SCF IS NOT CONVERGED)": lambda _: self._scf_end(UNCONVERGED),
            r"#? *TOTAL-FORCE *(?=\()": self._forces,
            r"#? *TOTAL-STRESS *(?=\()": self._stress,
        }

    def was_stopped(self) -> bool:
        run = self.run
        return not run.has_ended and (run.step.lacks_labels_of(run.previous) if run.step else run.previous is None)

    def end_run(self) -> Steps:
        yield from self._end_step()
        if self.run.previous is None:
            yield self.run.objection or NO_SCF

    def _end_step(self) -> Steps:
        run, step = self.run, self.run.step
        if step is None:
            return
        run.step, run.previous = None, step
        charge = self._charge()
        step.state = {**(charge or {}), **self._stated_functional()}
        if run.objection:
            yield run.objection
        elif charge is None:
            yield NO_CHARGE
        elif run.md_step is not None and (dumped := self._dumped(run.md_step, step)):
            forces = dumped.forces if step.forces is None else step.forces
            yield replace(step, positions=dumped.positions, cell=dumped.cell, forces=forces).frame()
        elif step.positions is None or run.md_step:  # a restart of MD prints the input, and moves on from it
            yield NO_STRUCTURE if run.md_step is None else NOT_DUMPED
        else:
            yield step.frame()

    def _charge(self) -> dict[str, float] | None:
        """Return the charge as an entry of a frame's info, or None if the run sets nelec and no file says to what."""
        run = self.run
        if not run.is_nelec_set and not self.nelec:
            return {"charge": -run.extra_electrons} if run.extra_electrons else {}
        if len(run.valences) != len(run.counts):
            return None
        valences = np.repeat(run.valences, run.counts)
        if self.nelec:
            return scanning.charge_info(valences, self.nelec + run.extra_electrons)
        is_whole = run.occupations > 0.8 * valences.sum()  # a parallel run may print only some of its k-points
        return scanning.charge_info(valences, round(run.occupations, 2)) if is_whole else None

    def _stated_functional(self) -> dict[str, str]:
        """Take the functional from the INPUT, since only that says whether the one of the pseudopotentials holds."""
        spelling = self.settings.get("dft_functional", "").replace("default", self.run.functional)
        return functional_info(spelling, _DISPERSION.get(self.settings.get("vdw_method", "none")))

    def _occupations(self, _: str) -> None:
        if self.run.is_nelec_set and not self.nelec:
            self.run.occupations += self.vectors(r"\d+ ", None, columns=2)[:, 1].sum()

    def _dumped(self, number: int, step: Step) -> Step | None:
        if self.dump is None and self.dump_path:
            try:
                self.dump = Dump(self.dump_path, self.run.atoms)
            except UserError as error:
                raise UserError(f"{self.dump_path.name} {error}") from None
        return self.dump.structure(number, step.forces) if self.dump and step.numbers is not None else None

    def _coordinates(self, is_direct: bool) -> Steps:
        yield from self._end_step()
        run, numbers, coordinates = self.run, [], []
        for row in self.rows(rf"(?:tau[cd]_)?({_FIRST_COLUMN})(.*)", run.atoms):
            numbers.append(self.element(row[1]))
            coordinates.append(self.lines.values(row[2], 4)[:3])  # the fourth shows that none was lost
            if "empty" in row[1]:
                run.objection = scanning.GHOSTS
        run.numbers, run.coordinates = np.array(numbers), np.array(coordinates)
        run.is_direct, run.is_announced = is_direct, True

    def _lattice(self, _: str) -> Steps:
        yield from self._end_step()
        self.run.lattice = self.vectors(r"(?=[-+]?\d)", 3)
        self.run.lattice_line = self.lines.number

    def _check_lattice(self, _: str) -> None:
        if self.run.lattice_line != self.lines.number:
            raise self.lines.error("the lattice vectors are missing above")

    def _md_step(self, text: str) -> Steps:
        number = int(np.nan_to_num(self.number(text.partition(":")[2])))
        if self.run.md_step is not None:  # some versions announce the first step after its SCF cycle
            yield from self._end_step()
        counts_from_one = text.startswith(":")  # the space before the colon went when the count changed
        self.run.md_step = number - 1 if counts_from_one else number

    def _open_step(self) -> Generator[RawFrame | NoFrame, None, Step]:
        """Return the step of the SCF cycle at hand. A hybrid functional has several cycles before the forces."""
        run = self.run
        if run.step and run.step.forces is not None:
            yield from self._end_step()
            if run.md_step is not None:
                run.md_step += 1
        if run.step is None:
            run.step, run.is_announced = self._structure(), False
        return run.step

    def _energy(self, text: str) -> Steps:
        """Take the energy of each iteration too, since a cycle that fails has no final one."""
        step = yield from self._open_step()
        step.energy = self.number(text)

    def _structure(self) -> Step:
        run = self.run
        if run.lattice is None or run.lattice_constant is None or run.coordinates is None:
            raise self.lines.error("the lattice constant, the lattice or the coordinates are missing above")
        scale = units.Bohr * run.lattice_constant
        cell = scale * run.lattice
        positions = run.coordinates @ cell if run.is_direct else scale * run.coordinates
        return Step(run.numbers, positions if run.is_announced else None, cell)

    def _scf_end(self, unconverged: str) -> Steps:
        step = yield from self._open_step()
        step.unconverged = unconverged

    def _forces(self, text: str) -> None:
        unit = self.unit_in_brackets(re.sub(r" +/", "/", text))
        if self.run.step:
            self.run.step.forces = unit * self.vectors(_FIRST_COLUMN, self.run.atoms)

    def _stress(self, text: str) -> None:
        """Take the stress, to which ABACUS gives the sign of a pressure."""
        if self.run.step and self.run.step.stress is None:
            self.run.step.stress = -self.unit_in_brackets(text) * self.vectors(r"(?=[-+]?\d|-?nan)", 3)


def read_abacus(path: str) -> Steps:
    log = beside(Path(path), "running_md.log") if _is_dump(Path(path)) else Path(path)
    if log is None:
        yield NO_LOG
        return
    with open_lines(log, "TOTAL") as lines:
        scanner = _Log(lines, beside(log, "MD_dump"), _settings(log))
        yield from scanner.steps(_Run())
    if scanner.dump and scanner.dump.is_cut:
        raise UnfinishedStep()


def _input_of(path: Path) -> Path | None:
    """Return the list of all settings that ABACUS writes beside its log."""
    return beside(path, "INPUT.info") or beside(path, "INPUT")


def _settings(log: Path) -> dict[str, str]:
    if not (path := _input_of(log)):
        return {}
    with open_lines(path) as lines:
        return {words[0]: words[1] for words in (line.lower().split() for line in lines) if len(words) > 1}


def _is_dump(path: Path) -> bool:
    return plain_name(path).lower() == "md_dump"


def _side_files(path: Path) -> list[Path]:
    is_other_log = re.fullmatch(r"running_(?!md).*\.log", plain_name(path).lower())
    dump = None if _is_dump(path) or is_other_log else beside(path, "MD_dump")
    return list(filter(None, [dump, _input_of(path)]))


FORMAT = Format(
    "abacus",
    "ABACUS output",
    read_abacus,
    names=r"running_(scf|nscf|relax|cell-relax|md)\.log|md_dump",
    content=("", r"(?m)^ *READING (GENERAL|UNITCELL) INFORMATION *$"),
    companions=_side_files,
    is_output=True,
)
