"""The physical checks: where they start, and how long each may take."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

import numpy as np
from ase import Atoms

from mlip.evaluation.dimers import check_dimers
from mlip.evaluation.dynamics import check_conservation, check_heating, has_vacuum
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
_MEND = "use more memory, or leave out --checks"


def run_checks(calculator: MLIPCalculator, scores: Sequence[Scores]) -> tuple[list[Finding], list[Chart]]:
    log.info("Running the physical checks, for up to %.0f s each", SECONDS)
    present = {element for one in scores for element in one.frames.elements}
    with explained(lambda: f"in the check of dimer curves; {_MEND}"):
        results = [check_dimers(calculator.committee, present, SECONDS)]
    starts = list(starting_frames(calculator, scores))
    if not starts:
        results.append((Finding(Level.CAUTION, "No frame has neighbouring atoms, so no dynamics was run."), []))
    else:
        origin, atoms = starts[0]
        while not has_vacuum(atoms).any() and len(atoms) < FEWEST_ATOMS:
            atoms = atoms.repeat(1 + (np.arange(3) == atoms.cell.lengths().argmin()))
        with _starting_at(origin, atoms):
            results.append(check_conservation(_with(calculator, atoms), NVE_STEPS, SECONDS))
            results.append(check_heating(_with(calculator, atoms), HEATED_STEPS, SECONDS))
        note = f"Dynamics began at {origin}, {atoms.get_chemical_formula()}"
        if solid := next((start for start in starts if not has_vacuum(start[1]).any()), None):
            with _starting_at(*solid):
                results.append(check_state(_with(calculator, solid[1]), SECONDS))
            note += ", as did the relaxation" if solid[0] == origin else f"; the relaxation at {solid[0]}"
        results.append((Finding(Level.NOTE, note + "."), []))
    return [finding for finding, _ in results], [chart for _, charts in results for chart in charts]


def starting_frames(calculator: MLIPCalculator, scores: Sequence[Scores]) -> Iterator[tuple[str, Atoms]]:
    """Origin and structure of the most stable frames, the best first: by their labels where they have them."""
    candidates = []
    for number, one in enumerate(scores):
        frames = one.frames
        energy = np.where(frames.has("energy"), frames.column("energy"), np.nan_to_num(one.energy))
        energy = (energy - reference_energy(calculator.committee, frames)) / frames.sizes
        size = np.maximum(frames.sizes, MOST_ATOMS)
        order = np.lexsort((energy, size))
        candidates += [(size[index], energy[index], number, index) for index in order[frames.pairs[order] > 0][:100]]
    for *_, number, index in sorted(candidates)[:100]:
        yield scores[number].frames.origin(index), scores[number].frames.atoms(index)


def _starting_at(origin: str, atoms: Atoms) -> AbstractContextManager[None]:
    return explained(lambda: f"in the checks, on {origin} ({len(atoms):,} atoms); add a smaller frame, {_MEND}")


def _with(calculator: MLIPCalculator, atoms: Atoms) -> Atoms:
    copy = atoms.copy()
    copy.calc = calculator
    return copy
