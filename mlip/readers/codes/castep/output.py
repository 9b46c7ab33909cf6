"""Read CASTEP's main output, the .castep file.

ASE's reader takes only the last of the runs that a file has gathered, does not see an SCF cycle that failed, and
takes every number to be in the default units.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from mlip.readers.codes.functionals import functional_info
from mlip.readers.codes.scanning import UNCONVERGED, Handler, OutputRun, RunScanner, Step, electronic_state
from mlip.readers.lines import open_lines, whole
from mlip.readers.raw import NoFrame

NO_ENERGY = NoFrame("CASTEP computed no ground state in this run; use the output of the run that it continues")
NO_STRUCTURE = NoFrame("CASTEP did not print the structure of the step; compute it as a single point")
INCOMPLETE_ENERGY = NoFrame("the free energy or its dispersion correction is missing; check that the file is whole")
MIXTURE = NoFrame("the sites hold mixtures of elements; compute an ordered cell")
IMAGES = NoFrame("it is a transition-state search or path-integral MD; compute its structures as single points")

Result: TypeAlias = Step | NoFrame
_SCHEMES = {"G06": "D2", "D3": "D3", "D3(BJ)": "D3BJ", "D4": "D4", "TS": "TS", "MBD": "MBD", "MBD*": "MBD"}
_FULL = r"\*+ (?:(?:Symmetrised|Constrained|Unconstrained) )*"  # at a high IPRINT, the parts have tables too


@dataclass(slots=True)
class _Run(OutputRun):
    charge: float = 0.0
    has_dispersion: bool = False
    scheme: str | None = None  # the kind of dispersion correction
    cell: np.ndarray | None = None
    numbers: np.ndarray | None = None
    fractions: np.ndarray | None = None
    awaited: frozenset[str] = frozenset()  # the terms that the step's energy still lacks
    unconverged: str = ""
    in_scf: bool = False
    is_after_md: bool = False  # the forces that follow MD hold a Langevin thermostat's noise, and are passed over


class _Output(RunScanner):
    run: _Run

    def handlers(self) -> dict[str, Handler]:
        return {
            r"\| +CCC +AA +SSS": self.start_run,
            r"Total time +=": self.sets("run.has_ended"),
            r"type of calculation +: transition state|path integral MD +: ON": self.sets("run.objection", IMAGES),
            r"x +Mixture +Fractional": self.sets("run.objection", MIXTURE),
            r"net charge of system +:": self.reads("run.charge", self.number),
            r"DFT\+D: Semi-empirical dispersion correction +: on": self.sets("run.has_dispersion"),
            r"using functional +:": self.reads("run.functional", str),
            r"SEDC with +:": self.reads(
                "run.scheme", lambda text: _SCHEMES.get(text.partition("correction")[0].strip())
            ),
            r"Finished MD": self.sets("run.is_after_md"),
            r"Total number of ions in cell =": self.reads("run.atoms", self.atom_count),
            r"Unit Cell\s*$": self.sets("run.cell", None),
            r"Real Lattice(?=\()": self._cell,
            r"Cell Contents\s*$": self.sets("run.fractions", None),
            r"x +Element +Atom +Fractional coordinates": self._atoms,
            r"Calculating total energy with cut-off": self._another_cutoff,
            r"SCF loop +Energy": self._start_scf,
            r"\*Warning\* max\. SCF cycles performed|Warning: electronic minimi[sz]ation did not": self._scf_failed,
            r"Final energy *=": self._energy,
            r"Final energy, E *=": self._smeared_energy,
            r"Final free energy \(E-TS\) *=": lambda text: self._better_energy(text, "entropy"),
            r"Dispersion corrected final energy\* *=": lambda text: self._better_energy(text, "dispersion"),
            r"Dispersion corrected final free energy[^=]*=": lambda text: self._better_energy(text, "dispersion"),
            rf"{_FULL}Forces \*": self._forces,
            r"\*+ (?:Symmetrised )?Stress Tensor \*": self._stress,
        }

    def was_stopped(self) -> bool:
        run = self.run
        if run.has_ended or (run.step or run).unconverged:  # CASTEP aborts after a failed SCF cycle
            return False
        if run.step is None:
            return run.in_scf or run.previous is None
        return bool(run.awaited) or run.step.lacks_labels_of(run.previous)

    def end_run(self) -> Iterator[Result]:
        yield from self._end_step()
        if self.run.unconverged:
            yield NoFrame(f"{UNCONVERGED}, and CASTEP stopped without an energy; raise MAX_SCF_CYCLES")
        elif self.run.previous is None:
            yield NO_ENERGY

    def _end_step(self) -> Iterator[Result]:
        run = self.run
        if run.step:
            fault = NO_STRUCTURE if run.step.positions is None else INCOMPLETE_ENERGY if run.awaited else None
            yield run.objection or fault or run.step
            run.step, run.previous = None, run.step

    def _cell(self, text: str) -> None:
        unit = self.unit_in_brackets(text)
        self.run.cell, self.run.is_announced = unit * self.vectors(r"(?=-?\d+\.\d)", 3, columns=6)[:, :3], True

    def _atoms(self, _: str) -> None:
        run = self.run
        if run.objection:
            return
        if not run.atoms:
            raise self.lines.error("the number of ions is missing above")
        rows = self.rows(r"x +([A-Za-z]\S*) +\d+ (.*)", run.atoms)
        numbers, fractions = zip(*((self.element(row[1]), self.lines.values(row[2], 3)) for row in rows), strict=True)
        run.numbers, run.fractions, run.is_announced = np.array(numbers), np.array(fractions), True

    def _structure(self) -> Step:
        run = self.run
        if run.cell is None or run.fractions is None:
            return Step()
        return Step(run.numbers, run.fractions @ run.cell, run.cell)

    def _another_cutoff(self, _: str) -> None:
        """Drop the energy so far: the correction for a finite basis computes lower cutoffs before the true one."""
        if self._step_at_structure() and not self.run.is_announced:
            self.run.step, self.run.is_announced = None, True

    def _start_scf(self, _: str) -> Iterator[Result]:
        if self.run.is_announced:
            yield from self._end_step()
        self.run.in_scf, self.run.unconverged = True, ""

    def _scf_failed(self, _: str) -> None:
        """Mark the cycle as unconverged. The warning comes before the energy, and a second one may follow it."""
        run = self.run
        (run.step if run.step and not run.in_scf and not run.is_announced else run).unconverged = UNCONVERGED

    def _energy(self, text: str) -> Iterator[Result]:
        yield from self._end_step()
        run = self.run
        functional = functional_info(run.functional, run.scheme if run.has_dispersion else "")
        state = electronic_state(run.charge, None, is_molecule=False) | functional
        structure = self._structure() if run.is_announced else Step()
        run.step = replace(structure, energy=self._quantity(text), state=state, unconverged=run.unconverged)
        run.awaited = frozenset(["dispersion"] if run.has_dispersion else [])
        run.is_announced, run.in_scf, run.unconverged = False, False, ""

    def _smeared_energy(self, text: str) -> Iterator[Result]:
        yield from self._energy(text)
        self.run.awaited |= {"entropy"}

    def _better_energy(self, text: str, term: str) -> None:
        if self.run.step and term in self.run.awaited and not self.run.is_announced:
            self.run.step.energy = self._quantity(text)
            self.run.awaited -= {term}

    def _quantity(self, text: str) -> float:
        return self.number(whole(text)) * self.unit("".join(text.split()[1:2]))

    def _step_at_structure(self) -> Step | None:
        """Return the step if it is at the structure last printed. An optimisation may go back a step at its end."""
        step, now = self.run.step, self._structure()
        if step is None or step.positions is None or now.positions is None:
            return None
        pairs = ((step.positions, now.positions), (step.cell, now.cell))
        return step if all(np.array_equal(old, new) for old, new in pairs) else None  # type: ignore[arg-type]

    def _table_unit(self) -> float:
        self.lines.following()  # the table's frame
        return self.unit_in_brackets(self.lines.following())

    def _forces(self, _: str) -> None:
        step = self._step_at_structure()
        if step is None or step.numbers is None or self.run.objection or self.run.is_after_md:
            return
        unit, forces, moves = self._table_unit(), [], []
        for row in self.rows(r"\* +[A-Z]\S*(?: +\[\S*\])? +\d+ (.*)", len(step.numbers)):
            forces.append(self.lines.values(row[1].replace("(cons'd)", " "), 3))
            moves.append([not mark for mark in re.findall(r"[^\s(]+ ?(\(cons'd\))?", row[1])[:3]])
        if not np.all(moves):
            step.move_mask = np.array(moves)
        if step.forces is None or np.all(moves):  # a constrained table has zeros where an earlier one has forces
            step.forces = unit * np.array(forces)

    def _stress(self, _: str) -> None:
        if step := self._step_at_structure():
            step.stress = self._table_unit() * self.vectors(r"\* +[xyz](?= +[-\d])", 3)


def read_log(path: str) -> Iterator[Result]:
    with open_lines(path, "Final") as lines:
        yield from _Output(lines).steps(_Run())
