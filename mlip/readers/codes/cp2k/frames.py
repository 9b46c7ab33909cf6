"""Read a CP2K project: single points from the main output, and MD or an optimisation from its several files.

ASE reads neither. dpdata pairs the files by counting their frames, which goes wrong after a restart or where they are
printed at different strides. Here a step is found in the other files by its energy, which has ten decimals.
"""

import bisect
import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from ase import units

from mlip.core.errors import UserError
from mlip.readers.codes.cp2k import files
from mlip.readers.codes.cp2k.files import Moment, Restart, TrajectoryFrame
from mlip.readers.codes.cp2k.output import Calculation, Cp2kRun, read_log
from mlip.readers.codes.cp2k.project import TRAJECTORY_NAME, Project, project_of
from mlip.readers.codes.cp2k.runs import complete, conditions, objection_in
from mlip.readers.codes.cp2k.units import Forces, evident_units, stated_units
from mlip.readers.codes.scanning import STOPPED, Step, mask_from_zeros
from mlip.readers.limits import MAX_LINE, open_text
from mlip.readers.lines import element_of
from mlip.readers.raw import Format, NoFrame, RawFrame, Steps, UnfinishedStep, until_error

NO_POSITIONS = NoFrame("there is no PROJECT-pos-1.xyz with the step; keep that file, in the format XMOL")
NO_COORDINATES = NoFrame("CP2K did not print the structure; set PRINT_LEVEL MEDIUM")
NO_CELL = NoFrame("no file gives the cell of the step; keep PROJECT-1.cell, which MOTION/PRINT/CELL writes")
NO_OUTPUT = NoFrame(
    "no main output of CP2K in the folder has the step; put it there, or for MD the files of forces and cells"
)
NO_ENERGY = NoFrame("CP2K ended without an energy; look for the cause at the end of its output")
ABORTED = NoFrame("the SCF cycle did not converge, and CP2K stopped without an energy; raise MAX_SCF")

_SINGLE_POINTS = ("ENERGY", "ENERGY_FORCE", "WAVEFUNCTION_OPTIMIZATION", "WFN_OPT")
_OPTIMISATIONS = ("GEO_OPT", "GEOMETRY_OPTIMIZATION", "CELL_OPT")
_MOVING = ("MD", *_OPTIMISATIONS)
_STEPS_FOR_UNITS = 30
_SAME_ENERGY = 1e-10 * units.Hartree  # the last digit in a trajectory


def read_cp2k(path: str) -> Steps:
    project = project_of(Path(path))
    if Path(path) not in project.outputs and not project.positions:
        yield NO_POSITIONS if "-pos-" not in Path(path).name.lower() else _other_kind("BAND")
        return
    reader = _Reader(Path(path), project)
    yield from reader.steps()
    if reader.is_cut:
        raise UnfinishedStep()


@dataclass(frozen=True)
class _Match:
    run: Cp2kRun
    calculation: Calculation


class _Reader:
    def __init__(self, path: Path, project: Project) -> None:
        self.path, self.project, self.is_cut = path, project, False
        self.runs: list[Cp2kRun] = []
        self.restart = files.read_restart(project.restart) if project.restart else Restart()
        for output in project.outputs:
            with self._naming(output):
                self.runs += read_log(output)
        for run in self.runs:
            complete(run, self.restart)
        moving = (run for run in self.runs if run.kind not in _SINGLE_POINTS)
        self.by_energy = sorted((_Match(run, one) for run in moving for one in run.calculations), key=_energy)
        self.used: set[int] = set()  # the `id` of each calculation that a snapshot has matched

    @contextlib.contextmanager
    def _naming(self, file: Path) -> Iterator[None]:
        """Make errors in the block name `file`. If the file was cut short, keep what was read before the cut."""
        try:
            yield
        except UnfinishedStep:
            self.is_cut = True
        except UserError as error:
            raise error if file == self.path else UserError(f"{file.name} {error}") from None

    def steps(self) -> Steps:
        for run in self.runs:
            yield from self._first_step(run)
        if self.project.positions:
            yield from self._trajectory(self.project.positions)
        for run in self.runs:
            is_used = any(id(calculation) in self.used for calculation in run.calculations)
            if run.kind not in _SINGLE_POINTS and not is_used:
                why = run.objection or (NO_POSITIONS if run.kind in _MOVING else _other_kind(run.kind))
                yield from (why for calculation in run.calculations if not self._is_first_step(run, calculation))

    def _is_first_step(self, run: Cp2kRun, calculation: Calculation) -> bool:
        return run.kind in _OPTIMISATIONS and run.positions is not None and calculation is run.start

    def _first_step(self, run: Cp2kRun) -> Steps:
        """Yield the step whose structure is in the main output. An optimisation leaves it out of its trajectory."""
        self.is_cut |= run.is_cut
        if run.kind in _SINGLE_POINTS and _is_whole(run):
            last = run.calculations[-1]  # any before it are of strained cells, for a numerical stress
            if last.forces is None:
                last.forces = self._force_table(run)
            yield (NO_COORDINATES if run.positions is None else _frame(run, replace(last, positions=run.positions)))
        elif run.start and self._is_first_step(run, run.start):
            yield _frame(run, replace(run.start, positions=run.positions))
        elif run.has_ended and not run.calculations and run.kind not in ("", *_SINGLE_POINTS, *_MOVING):
            yield _other_kind(run.kind)
        elif run.kind in _SINGLE_POINTS or not run.calculations:
            if run.unconverged or run.has_ended:
                yield ABORTED if run.unconverged else NO_ENERGY
            elif run is self.runs[-1] and not self.project.positions:
                self.is_cut = True
            elif not run.is_cut:
                yield STOPPED

    def _force_table(self, run: Cp2kRun) -> np.ndarray | None:
        """Return the forces of a separate file. It does not say which run wrote a table, so both must be unique."""
        tables = []
        if self.project.force_table and len(self.runs) == 1 and run.kind == "ENERGY_FORCE":
            with self._naming(self.project.force_table):
                tables = files.read_force_tables(self.project.force_table)
        return tables[0] if len(tables) == 1 else None

    def _trajectory(self, path: Path) -> Steps:
        forces, cells, stresses = self._forces(), self._matrices("cells", 12), self._matrices("stresses", 11)
        (length, force), previous = self._units(path, forces), None
        with self._naming(path):
            for snapshot in files.read_snapshots(path):
                match = self._match(snapshot.energy)
                is_repeated = previous is not None and np.array_equal(previous.vectors, snapshot.vectors)
                previous = snapshot
                if is_repeated and not snapshot.is_dynamics and not (match and match.calculation.ends_step):
                    continue  # an optimisation ends by writing its last step again
                if not match and self.path in self.project.outputs:
                    continue  # the step is of another restart than the one that the user named
                written = forces.get((snapshot.moment, snapshot.energy))
                step = self._step(snapshot, match, None if written is None else force * written)
                if step is None:
                    yield NO_OUTPUT
                    continue
                step.positions, step.cell = length * snapshot.vectors, _cell(snapshot, step, cells)
                if match and match.calculation.ends_step and step.stress is None:  # in MD it holds the atoms' motion
                    rows = stresses.get(snapshot.moment, [])
                    step.stress = -units.bar * rows[0] if len(rows) == 1 else None
                yield _frame(match.run if match else Cp2kRun(objection=objection_in(self.restart)), step)

    def _step(self, snapshot: TrajectoryFrame, match: _Match | None, forces: np.ndarray | None) -> Step | None:
        if match:
            step: Step = replace(match.calculation)
            # A line search may settle on an earlier trial, and the file still gets the forces of the last.
            if step.forces is None and (snapshot.is_dynamics or match.calculation.ends_step):
                step.forces = forces
        elif snapshot.is_dynamics and forces is not None and not any(run.objection for run in self.runs):
            elements = [element_of(kind) for kind in snapshot.kinds]
            alike = (run for run in self.runs if run.numbers is not None and run.numbers.tolist() == elements)
            pbc, state = conditions(next(alike, Cp2kRun()), self.restart)
            step = Step(energy=snapshot.energy, forces=forces, pbc=snapshot.pbc or pbc, state=state)
        else:
            return None
        if step.numbers is None:  # the main output's come first, since a kind's name need not be an element's
            step.numbers = np.array([element_of(kind) for kind in snapshot.kinds])
        if not step.numbers.all():
            raise UserError(f"step {snapshot.moment[0]} has an atom that is no element; unset PRINT_ATOM_KIND")
        return step

    def _match(self, energy: float) -> _Match | None:
        """Return the best calculation of this energy. A restart or a line search may compute a structure again."""
        margin = _SAME_ENERGY + 4 * np.spacing(abs(energy))
        first = bisect.bisect_left(self.by_energy, energy - margin, key=_energy)
        last = bisect.bisect_right(self.by_energy, energy + margin, key=_energy)
        match = min(self.by_energy[first:last][:100], key=self._preference, default=None)
        if match:
            self.used.add(id(match.calculation))
        return match

    def _preference(self, match: _Match) -> tuple[bool, bool, bool]:
        calculation = match.calculation
        return id(calculation) in self.used, not calculation.ends_step, calculation.forces is None

    def _forces(self) -> Forces:
        found = {}
        if path := self.project.forces:
            with self._naming(path):
                for snapshot in files.read_snapshots(path):
                    if snapshot.vectors.any():  # a step whose forces were not computed gets zeros
                        found[snapshot.moment, snapshot.energy] = snapshot.vectors
        return found

    def _matrices(self, name: str, columns: int) -> dict[Moment, list[np.ndarray]]:
        if path := getattr(self.project, name):
            with self._naming(path):
                return files.read_matrices(path, columns)
        return {}

    def _units(self, positions: Path, forces: Forces) -> tuple[float, float]:
        if self.project.restart:
            return stated_units(self.restart)
        # An error is raised when its step is reached.
        snapshots, _ = until_error(itertools.islice(files.read_snapshots(positions), _STEPS_FOR_UNITS))
        return evident_units(snapshots, forces, self.runs)


def _other_kind(kind: str) -> NoFrame:
    return NoFrame(f"RUN_TYPE {kind[:40]} does not print its structures; compute them with ENERGY_FORCE")


def _is_whole(run: Cp2kRun) -> bool:
    """Return whether a single point has all its results."""
    return bool(run.calculations) and (run.has_ended or (run.calculations[-1].forces is not None and not run.is_cut))


def _energy(match: _Match) -> float:
    return float(np.nan_to_num(match.calculation.energy or 0.0))


def _cell(snapshot: TrajectoryFrame, step: Step, cells: dict[Moment, list[np.ndarray]]) -> np.ndarray | None:
    """Return the step's cell. The cell file has most digits, but its row may be of another run of the same step."""
    rows = cells.get(snapshot.moment, []) if snapshot.cell is None else [snapshot.cell]
    if step.cell is None:
        return rows[0] if rows and all(np.allclose(row, rows[0], atol=1e-5) for row in rows) else None
    gaps = [np.abs(np.linalg.norm(row, axis=1) - np.linalg.norm(step.cell, axis=1)).max() for row in rows]
    return rows[np.argmin(gaps)] if rows and min(gaps) < 2e-3 else step.cell


def _frame(run: Cp2kRun, step: Step) -> RawFrame | NoFrame:
    assert step.numbers is not None and step.positions is not None
    if run.objection:
        return run.objection
    if step.cell is None and any(step.pbc):
        return NO_COORDINATES if run.kind in _SINGLE_POINTS else NO_CELL
    if len({len(part) for part in (step.numbers, step.positions, step.forces) if part is not None}) > 1:
        raise UserError("the structure and the forces differ in their atoms; check that the files are of one run")
    move_mask = None if step.forces is None else mask_from_zeros(step.forces, is_symmetrised=False)
    return replace(step, move_mask=move_mask).frame()


def _is_other_xyz(path: Path) -> bool:
    """Return whether the file is extended XYZ that another program has saved under the name of a trajectory."""
    with open_text(path) as file:
        comment = [file.readline(MAX_LINE) for _ in range(2)][1]
    return "Properties=" in comment and "Step=" not in comment


FORMAT = Format(
    "cp2k",
    "CP2K output",
    read_cp2k,
    names=TRAJECTORY_NAME,
    disclaims=_is_other_xyz,
    content=("", r"(?m)^ +(CP2K\| version string|GLOBAL\| Run type)"),
    companions=lambda path: project_of(path).companions_of(path),
    is_output=True,
)
