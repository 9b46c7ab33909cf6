"""Read the main output of FHI-aims.

ASE's reader raises an error for the whole file where one SCF cycle failed or the run was cut short, and knows one run
a file, no total charge and no spin.
"""

import re
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from mlip.readers.codes.functionals import functional_info
from mlip.readers.codes.scanning import UNCONVERGED, Handler, OutputRun, RunScanner, Step, electronic_state
from mlip.readers.lines import open_lines
from mlip.readers.raw import Format, NoFrame, Steps

NO_ENERGY = NoFrame("FHI-aims ended without a total energy; look for the cause at the end of its output")
NO_STRUCTURE = NoFrame("FHI-aims did not print the structure of the step; compute it as a single point")
NOT_ATOMS = NoFrame(
    "the electrons are not those of the atoms, as with empty sites or a species that is not named for its element; "
    "compute the atoms alone, under their symbols"
)
_SCF_FAILURE = r"\W*(?:WARNING! SELF-CONSISTENCY CYCLE DID NOT CONVERGE|scf_solver: SCF cycle not conv)"
_STRESS = r"\| +(?:Analytical stress tensor - Symmetrized|Numerical stress tensor) "


@dataclass(slots=True)
class _Run(OutputRun):
    electrons: float | None = None
    charge: float = 0.0
    unpaired: float | None = None
    dispersion: str | None = ""
    fixed: list[tuple[int, str]] = field(default_factory=list)  # an atom, and the axes along which it is held
    coming: Step = field(default_factory=Step)  # the structure last printed, and what precedes its energy
    in_scf: bool = False
    has_converged: bool = False  # the last SCF cycle converged


class _Output(RunScanner):
    run: _Run

    def handlers(self) -> dict[str, Handler]:
        return {
            r"Invoking FHI-aims": self.start_run,
            r"Have a nice day": self.sets("run.has_ended"),
            r"\| Number of atoms +:": self._atom_count,
            r"\| Number of spin channels +:": self.reads("run.unpaired", lambda n: 0 if self.number(n) == 1 else None),
            # These four are in the echo of control.in.
            r"xc +(?:dfauto +)?": self.reads("run.functional", lambda text: "".join(text.split()[:1])),
            r"vdw_correction_hirshfeld\b": partial(self._correction, "TS"),
            r"many_body_dispersion\b": partial(self._correction, "MBD"),
            r"many_body_dispersion_|vdw_(?:ts|correction)\b|d3\b|hybrid_xc_coeff": partial(self._correction, None),
            r"Charged system requested: Charge =": self._charge,
            r"The structure contains +\d+ atoms, +and a total of": self.reads("run.electrons", self.number),
            r"Found relaxation constraint for atom": self._constraint,
            r"Input geometry:": self._input_structure,
            r"Updated atomic structure:": self._next_structure,
            r"(?:Final a|A)tomic structure .{0,30}used in the preceding time step": self._last_structure,
            r"Calculation of original geometry": self.sets("run.is_announced"),  # after a numerical stress
            r"Begin self-consistency loop:": self._start_scf,
            r"Self-consistency cycle converged": self.sets("run.has_converged"),
            _SCF_FAILURE: self.sets("run.coming.unconverged", UNCONVERGED),
            r"\| N = N_up - N_down +:": self.reads("run.unpaired", self.number),
            _STRESS: self.reads("run.coming.stress", lambda _: self.vectors(r"\| +[xyz](?= +[-\d])", 3)),
            r"Energy and forces in a compact form": self._energy,
            r"Total atomic forces \(": self._forces,
        }

    def was_stopped(self) -> bool:
        run = self.run
        if run.has_ended or (run.in_scf and run.coming.unconverged):
            return False
        if run.step is None:
            return run.in_scf or run.previous is None
        if not run.has_converged and not run.step.unconverged:
            return True
        return run.step.positions is None or run.step.lacks_labels_of(run.previous)

    def end_run(self) -> Steps:
        yield from self._end_step()
        if self.run.in_scf and self.run.coming.unconverged:
            yield NoFrame(f"{UNCONVERGED}, and FHI-aims stopped without an energy; raise sc_iter_limit")
        elif self.run.previous is None:
            yield NO_ENERGY

    def _end_step(self) -> Steps:
        run, step = self.run, self.run.step
        if step is None:
            return
        run.step, run.previous = None, step
        if step.numbers is None or step.positions is None:
            yield NO_STRUCTURE
        elif run.electrons is not None and abs(step.numbers.sum() - run.charge - run.electrons) > 2e-3:
            yield NOT_ATOMS
        else:
            is_molecule = step.cell is None
            state = electronic_state(run.charge, self._multiplicity(step.numbers) if is_molecule else None, is_molecule)
            stated = state | functional_info(run.functional, run.dispersion)
            yield replace(step, pbc=(not is_molecule,) * 3, state=stated, move_mask=self._move_mask()).frame()

    def _multiplicity(self, numbers: np.ndarray) -> int | None:
        """Return the multiplicity, or None where fractional occupations leave it open."""
        unpaired = self.run.unpaired
        if unpaired is None or not abs(unpaired - np.round(unpaired)) < 0.01:
            return None
        is_possible = (numbers.sum() - self.run.charge - round(unpaired)) % 2 == 0
        return abs(round(unpaired)) + 1 if is_possible else None

    def _move_mask(self) -> np.ndarray | None:
        moves = np.ones((self.run.atoms, 3), bool)
        for atom, axes in self.run.fixed:
            moves[atom] &= [axis not in axes for axis in "xyz"]
        return moves if self.run.fixed else None

    def _atom_count(self, text: str) -> None:
        self.run.atoms = self.run.atoms or self.atom_count(text)

    def _charge(self, text: str) -> None:
        self.run.charge = self.number(re.sub(r"\.(?=\s)", "", text))  # the sentence ends with a full stop

    def _correction(self, name: str | None, text: str) -> None:
        if not text.strip().lower().startswith(".f"):
            self.run.dispersion = name

    def _constraint(self, text: str) -> None:
        if match := re.match(r" *(\d{1,9}): +(All|[xyz]) coordinates? fixed", text):
            if not 0 < int(match[1]) <= self.run.atoms:
                raise self.lines.error(f"there is no atom {match[1]}")
            self.run.fixed.append((int(match[1]) - 1, "xyz" if match[2] == "All" else match[2]))

    def _input_structure(self, _: str) -> None:
        heading = self.lines.following()
        if "Unit cell:" not in heading and "No unit cell" not in heading and heading.endswith("\n"):
            raise self.lines.error("expected the unit cell, or word that there is none")
        cell = self.vectors(r"\|(?= +[-\d])", 3) if "Unit cell:" in heading else None
        rows = self.rows(r"\| *\d+: Species +(\S+)(.*)", self.run.atoms)
        numbers, positions = zip(*((self.element(row[1]), self.lines.values(row[2], 3)) for row in rows), strict=True)
        self.run.coming, self.run.is_announced = Step(np.array(numbers), np.array(positions), cell), True

    def _moved_structure(self) -> Step:
        """Read a structure from lines like those of geometry.in. MD at a fixed volume does not repeat the cell."""
        before = self.run.coming
        found: dict[str, list[list[float]]] = {"atom": [], "lattice_vector": [], "velocity": []}
        for row in self.rows(r"(atom|lattice_vector|velocity) (.*)"):
            found[row[1]].append(self.lines.values(row[2], 3))
        positions, cell = found["atom"], found["lattice_vector"]
        if before.numbers is None or len(positions) != len(before.numbers) or len(cell) not in (0, 3):
            raise self.lines.error(f"{len(positions)} atoms and {len(cell)} lattice vectors do not match the input")
        return Step(before.numbers, np.array(positions), np.array(cell) if cell else before.cell)

    def _next_structure(self, _: str) -> Steps:
        yield from self._end_step()
        self.run.coming, self.run.is_announced = self._moved_structure(), True

    def _last_structure(self, _: str) -> Steps:
        self.run.coming = structure = self._moved_structure()
        if self.run.step:
            self.run.step = replace(self.run.step, positions=structure.positions, cell=structure.cell)
        yield from self._end_step()

    def _start_scf(self, _: str) -> Steps:
        run = self.run
        if run.step and not run.has_converged and not run.step.unconverged:
            # After sc_init_iter iterations, FHI-aims prints results as if it were done, and starts over.
            run.is_announced = run.step.positions is not None
            run.step = None
        yield from self._end_step()
        run.in_scf, run.has_converged, run.coming.unconverged = True, False, ""

    def _energy(self, _: str) -> Steps:
        yield from self._end_step()
        run, rows = self.run, self.rows(r"\| ([A-Za-z][^:]*):(.*)")
        energies = [self.number(row[2]) for row in rows if row[1].startswith("Electronic free energy")]
        if not energies:
            raise self.lines.error("the electronic free energy is missing above")
        run.step = replace(run.coming, energy=energies[0], positions=run.coming.positions if run.is_announced else None)
        run.coming.stress, run.is_announced, run.in_scf = None, False, False

    def _forces(self, _: str) -> None:
        forces = self.vectors(r"\| *\d+ ", self.run.atoms)
        if self.run.step:
            self.run.step.forces = forces


def read_aims(path: str) -> Steps:
    with open_lines(path, "self-consistency") as lines:
        yield from _Output(lines).steps(_Run())


FORMAT = Format(
    "aims",
    "FHI-aims output",
    read_aims,
    content=("", r"(?m)^ +(Invoking FHI-aims|\| Number of spin channels +:)"),
    is_output=True,
)
