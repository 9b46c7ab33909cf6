"""The physical checks: where they start, and how long each may take."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
from ase import Atoms, units

from mlip.conditions import State
from mlip.data.cache.frames import Frames
from mlip.evaluation.dimers import check_dimers
from mlip.evaluation.dynamics import check_conservation, check_heating, has_vacuum
from mlip.evaluation.elements import short_formula
from mlip.evaluation.eos import check_state
from mlip.evaluation.plots import Chart
from mlip.evaluation.scores import Scores, reference_energy
from mlip.evaluation.verdict import Finding, Level
from mlip.interfaces.calculator import MLIPCalculator
from mlip.memory import explained

log = logging.getLogger(__name__)

SECONDS = 30.0  # for each of the four checks
NVE_STEPS, HEATED_STEPS = 2000, 4000
FEWEST_ATOMS, MOST_ATOMS = 24, 250  # a smaller crystal is repeated; a larger frame is the last choice
STRAINED = 5 * units.GPa  # in any component of the stress
COMPOUND = 6  # elements: a frame with more is likely to be a random mixture
_MEND = "use more memory, or leave out --checks"

Start = tuple[str, Atoms]  # a frame's origin and structure


@dataclass(frozen=True)
class Checks:
    findings: dict[str, Finding]  # of each check that was run, by its name in metrics.json
    remarks: list[Finding]
    charts: list[Chart]


def run_checks(calculator: MLIPCalculator, scores: Sequence[Scores], seconds: float | None = None) -> Checks:
    """`seconds` are for all four together."""
    share = SECONDS if seconds is None else seconds / 4
    log.info("Running the physical checks, for up to %.0f s", 4 * share)
    began = time.monotonic()

    def allowed(place: int) -> float:
        """The first to fourth check has its share, and what those before it left. The quick ones go first."""
        return max(share, began + place * share - time.monotonic())

    present = {element for one in scores for element in one.frames.elements}
    with explained(lambda: f"in the check of dimer curves; {_MEND}"):
        results = {"dimers": check_dimers(calculator.committee, present, allowed(1), calculator.head_index)}
    if starts := list(starting_frames(calculator, scores)):
        if solid := next((start for start in starts if not has_vacuum(start[1]).any()), None):
            with _starting_at(*solid):
                results["equation_of_state"] = check_state(_with(calculator, solid[1]), allowed(2))
        origin, atoms = starts[0]
        # A larger cell would have another total charge or spin.
        while not has_vacuum(atoms).any() and len(atoms) < FEWEST_ATOMS and State(**atoms.info) == State():
            atoms = atoms.repeat(1 + (np.arange(3) == atoms.cell.lengths().argmin()))
        with _starting_at(origin, atoms):
            results["nve"] = check_conservation(_with(calculator, atoms), NVE_STEPS, allowed(3))
            results["heating"] = check_heating(_with(calculator, atoms), HEATED_STEPS, allowed(4))
        remark = _where_they_began((origin, atoms), solid, len(calculator.committee.elements))
    else:
        remark = Finding(Level.CAUTION, "No frame has neighbouring atoms, so no dynamics was run.")
    findings = {name: finding for name, (finding, _) in results.items()}
    remarks, heads = [remark], calculator.committee.conditions.heads
    if len(heads) > 1:
        remarks.append(Finding(Level.NOTE, f"The checks are of the head {heads[calculator.head_index]} alone."))
    if any(finding.level == Level.INCOMPLETE for finding in findings.values()):
        remarks.append(Finding(Level.NOTE, f"The checks had {4 * share:g} s; --check-seconds gives them more."))
    return Checks(findings, remarks, [chart for _, charts in results.values() for chart in charts])


def starting_frames(calculator: MLIPCalculator, scores: Sequence[Scores]) -> Iterator[Start]:
    """The most stable frames of the calculator's head, the best first: by their labels where they have them."""
    candidates = []
    for number, one in enumerate(scores):
        frames = one.frames
        energy = np.where(frames.has("energy"), frames.column("energy"), np.nan_to_num(one.energy))
        energy = (energy - reference_energy(calculator.committee, frames)) / frames.sizes
        size = np.maximum(frames.sizes, MOST_ATOMS)
        flaws = _flaws(frames)
        order = np.lexsort((energy, flaws, size))
        best = order[((frames.pairs > 0) & (frames.column("head") == calculator.head_index))[order]][:100]
        candidates += [(size[index], flaws[index], energy[index], number, index) for index in best]
    for *_, number, index in sorted(candidates)[:100]:
        frames = scores[number].frames.select([index])
        atoms = frames.atoms(0)
        atoms.info = {name: frames.column(name).item() for name in ("charge", "spin")}
        yield frames.origin(0), atoms


def _flaws(frames: Frames) -> np.ndarray:
    """[frames]: how many reasons each gives to expect no stable structure.

    Among many formulas, the lowest energy may only show an element's poor offset. The right model would fail the
    checks from a frame that is far from equilibrium.
    """
    is_strained = np.abs(frames.column("stress")).max(1) > STRAINED
    is_mixture = frames.column("elements") > COMPOUND
    return np.sum([is_strained, is_mixture, frames.weights == 0], axis=0)  # with no weight, the label may be wrong


def _where_they_began(moved: Start, relaxed: Start | None, known_elements: int) -> Finding:
    text, tried = f"Dynamics began at {moved[0]}, {short_formula(moved[1])}", set(moved[1].numbers)
    if relaxed:
        elsewhere = f"; the relaxation at {relaxed[0]}, {short_formula(relaxed[1])}"
        text += ", as did the relaxation" if relaxed[0] == moved[0] else elsewhere
        tried |= set(relaxed[1].numbers)
    if len(tried) < known_elements:
        text += f". That tries {len(tried)} of the model's {known_elements} elements"
    return Finding(Level.NOTE, f"{text}.")


def _starting_at(origin: str, atoms: Atoms) -> AbstractContextManager[None]:
    return explained(lambda: f"in the checks, on {origin} ({len(atoms):,} atoms); add a smaller frame, {_MEND}")


def _with(calculator: MLIPCalculator, atoms: Atoms) -> Atoms:
    copy = atoms.copy()
    copy.calc = calculator
    return copy
