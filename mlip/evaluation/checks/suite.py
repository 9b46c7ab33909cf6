"""Run the physical checks: choose where they start, and how long each may take."""

import functools
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
from ase import Atoms
from ase.calculators.calculator import BaseCalculator

from mlip.core.conditions import State
from mlip.core.findings import Finding, Level
from mlip.data.frames import Frames
from mlip.evaluation.checks import property_checks
from mlip.evaluation.checks.dimers import check_dimers
from mlip.evaluation.checks.dynamics import check_conservation, check_heating
from mlip.evaluation.checks.eos import check_eos
from mlip.evaluation.checks.property_checks import MISHAPS, OF_A_CRYSTAL, Result, Solid, guarded, of_mishap
from mlip.evaluation.checks.subjects import STRAINED, as_sample, crystal_candidates, molecule_candidate, related_samples
from mlip.evaluation.plots import Chart
from mlip.evaluation.properties.crystal import idealized
from mlip.evaluation.properties.probe import Probe
from mlip.evaluation.properties.shapes import has_vacuum
from mlip.evaluation.tables import short_formula
from mlip.integrations.calculator import MLIPCalculator
from mlip.scoring.scores import Scores, reference_energy, unlearned_frames
from mlip.system.memory import explained

log = logging.getLogger(__name__)

SECONDS = 180.0  # for all checks together
# Each check's share of the time, in the order in which they run. The quick ones go first, and leave the rest theirs.
SHARES = {
    "dimers": 0.18,
    "equation_of_state": 0.07,
    **dict.fromkeys(("crystal", "elastic", "phonons", "vacancy", "surfaces", "vibrations"), 0.06),
    "nve": 0.14,
    "heating": 0.25,
}
NVE_STEPS, HEATED_STEPS = 2000, 4000
FEWEST_ATOMS, MOST_ATOMS = 24, 250  # a smaller crystal is repeated; a larger frame is the last choice
COMPOUND = 6  # elements: a frame with more is likely to be a random mixture
_HINT = "use more memory, or leave out --checks"

Start = tuple[str, Atoms]  # a frame's origin and structure


@dataclass(frozen=True)
class Checks:
    findings: dict[str, Finding]  # of each check that was run, by its name in metrics.json
    remarks: list[Finding]
    charts: list[Chart]


class TimeBudget:
    def __init__(self, seconds: float) -> None:
        self.seconds, self.began = seconds, time.monotonic()

    def allowed(self, check: str) -> float:
        """Return the check's seconds: its share, and what those before it left."""
        until_its_end = sum(list(SHARES.values())[: list(SHARES).index(check) + 1])
        return max(SHARES[check] * self.seconds, self.began + until_its_end * self.seconds - time.monotonic())


def run_checks(
    calculator: MLIPCalculator, scores: Sequence[Scores], related: Frames, seconds: float | None = None
) -> Checks:
    """Run all checks within `seconds`. Properties are compared with the `related` frames."""
    budget = TimeBudget(SECONDS if seconds is None else seconds)
    log.info("Running the physical checks, for up to %.0f s", budget.seconds)
    present = {element for one in scores for element in one.frames.elements}
    with explained(lambda: f"in the check of dimer curves; {_HINT}"):
        dimers = check_dimers(calculator.engine, present, budget.allowed("dimers"), calculator.head_index)
    results, starts = {"dimers": dimers}, list(starting_frames(calculator, scores))
    if solid := next((start for start in starts if not has_vacuum(start[1]).any()), None):
        with _starting_at(*solid):
            state = check_eos(_with(calculator, solid[1]), budget.allowed("equation_of_state"))
        results["equation_of_state"] = state
    related = related.select(_is_usable(calculator, related))
    results |= check_crystal(calculator, related, budget) | check_molecule(calculator, related, budget)
    if starts:
        origin, atoms = starts[0][0], _large_enough(starts[0][1])
        with _starting_at(origin, atoms):
            for name, check, steps in ("nve", check_conservation, NVE_STEPS), ("heating", check_heating, HEATED_STEPS):
                run = functools.partial(check, _with(calculator, atoms), steps, budget.allowed(name))
                results[name] = guarded("the dynamics", run)
        remarks = [_where_they_began((origin, atoms), solid, len(calculator.engine.capabilities.elements))]
    else:
        remarks = [Finding(Level.CAUTION, "No frame has neighbouring atoms, so no dynamics was run.")]
    findings = {name: finding for name, (finding, _) in results.items()}
    if solid and "crystal" not in findings:
        remarks.append(Finding(Level.NOTE, "No crystal was found in the frames, so none had its properties checked."))
    if len(heads := calculator.engine.capabilities.conditions.heads) > 1:
        remarks.append(Finding(Level.NOTE, f"The checks are of the head {heads[calculator.head_index]} alone."))
    if any(finding.level == Level.INCOMPLETE for finding in findings.values()):
        remarks.append(Finding(Level.NOTE, f"The checks had {budget.seconds:g} s; --check-seconds gives them more."))
    return Checks(findings, remarks, [chart for _, charts in results.values() for chart in charts])


def check_crystal(calculator: BaseCalculator, frames: Frames, budget: TimeBudget) -> dict[str, Result]:
    def probe(check: str) -> Probe:
        return Probe(calculator, budget.allowed(check), {"charge": 0, "multiplicity": 1})

    with explained(lambda: f"in the checks of a crystal; {_HINT}"):
        try:
            if not (found := _find_solid(frames, probe("crystal"))):
                return {}
        except MISHAPS as mishap:
            return {"crystal": (of_mishap(mishap, "the crystal and its properties"), [])}
        finding, solid = found
        results: dict[str, Result] = {"crystal": (finding, [])}
        if solid:
            for name, (subject, check) in OF_A_CRYSTAL.items():
                results[name] = guarded(subject, functools.partial(check, solid, probe(name)))
        return results


def _find_solid(frames: Frames, probe: Probe) -> tuple[Finding, Solid | None] | None:
    for index in crystal_candidates(frames):
        probe.check_time()
        sample = as_sample(frames, index)
        if ideal := idealized(sample, probe):
            finding, solid = property_checks.settle(ideal, sample.origin, related_samples(frames, index), probe)
            # A crystal that the data has only under pressure need not exist without it.
            if solid or sample.stress is None or np.abs(sample.stress).max() < STRAINED:
                return finding, solid
    return None


def check_molecule(calculator: BaseCalculator, frames: Frames, budget: TimeBudget) -> dict[str, Result]:
    if (index := molecule_candidate(frames)) is None:
        return {}
    start = as_sample(frames, index)
    probe = Probe(calculator, budget.allowed("vibrations"), start.atoms.info)
    with _starting_at(start.origin, start.atoms):
        check = functools.partial(property_checks.check_vibrations, start, related_samples(frames, index), probe)
        return {"vibrations": guarded("the vibrations", check)}


def _large_enough(atoms: Atoms) -> Atoms:
    # A larger cell would have another total charge or spin.
    while not has_vacuum(atoms).any() and len(atoms) < FEWEST_ATOMS and State(**atoms.info) == State():
        atoms = atoms.repeat(1 + (np.arange(3) == atoms.cell.lengths().argmin()))
    return atoms


def starting_frames(calculator: MLIPCalculator, scores: Sequence[Scores]) -> Iterator[Start]:
    """Yield the most stable frames of the calculator's head, the best first, by their labels where they have them."""
    candidates = []
    for number, one in enumerate(scores):
        frames = one.frames
        energy = np.where(frames.has("energy"), frames.column("energy"), np.nan_to_num(one.energy))
        energy = (energy - reference_energy(calculator.engine, frames)) / frames.sizes
        size = np.maximum(frames.sizes, MOST_ATOMS)
        flaws = _flaws(frames)
        order = np.lexsort((energy, flaws, size))
        best = order[((frames.pairs > 0) & _is_usable(calculator, frames))[order]][:100]
        candidates += [(size[index], flaws[index], energy[index], number, index) for index in best]
    for *_, number, index in sorted(candidates)[:100]:
        frames = scores[number].frames.select([index])
        atoms = frames.atoms(0)
        atoms.info = {name: frames.column(name).item() for name in ("charge", "spin")}
        yield frames.origin(0), atoms


def _is_usable(calculator: MLIPCalculator, frames: Frames) -> np.ndarray:
    """Return which frames are of the calculator's head, and in a state that it does not refuse, [frames]."""
    is_refused = np.any([unlearned_frames(file, frames) for file in calculator.engine.capabilities.files], axis=0)
    return (frames.column("head") == calculator.head_index) & ~is_refused


def _flaws(frames: Frames) -> np.ndarray:
    """Count for each frame the reasons to expect no stable structure from it.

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
    return explained(lambda: f"in the checks, on {origin} ({len(atoms):,} atoms); add a smaller frame, {_HINT}")


def _with(calculator: MLIPCalculator, atoms: Atoms) -> Atoms:
    copy = atoms.copy()
    copy.calc = calculator
    return copy
