"""Serve both Gaussian and ORCA, whose output is a chain of jobs on molecules, each at its own level of theory."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from mlip.readers.raw import NoFrame, RawFrame, Steps, until_error

LEVEL = "level"  # the info key of a frame's method and basis set
NOT_PROSE = r"\A(?!.*\.(?:py|ipynb|md|rst|html)$)"  # file names but those of prose and code, which quote outputs
SAME_PLACE = 2e-4  # Å; an input is echoed with five digits, or fewer
SAME_ENERGY = 1e-5  # Hartree, by which two converged runs of one calculation may differ

GHOSTS = NoFrame("ghost atoms lend their basis functions, which no model sees; compute the structure without them")
SURROUNDINGS = NoFrame("point charges or a field act on the atoms, which no model sees; compute them in isolation")
NO_POSITIONS = NoFrame("their positions are not printed, as in numerical derivatives; compute them as single points")
NO_ENERGY = NoFrame("the run gave no total energy that is known; compute the energy and the forces of its structure")
_OTHER_LEVEL = NoFrame(
    f"they are at another level of theory than the file's other steps; data.head_by={LEVEL} trains a head on each"
)


@dataclass(frozen=True)
class Result:
    """A result is the frame of one step, with its job and its level of theory."""

    frame: RawFrame  # in Hartree and Å
    job: int
    level: str


Results = Iterator[Result | NoFrame]  # one for each finished step


def frames_of(results: Results, head_by: str) -> Steps:
    """Yield each calculation once. Only one level of theory gives frames, unless each level is a head."""
    steps, error = until_error(results)  # the steps before it count, and show which frame is at fault
    yield from _of_one_level(_without_repeats(steps if steps or error else [NO_ENERGY]), head_by)
    if error:
        raise error


def rotation(source: np.ndarray, target: np.ndarray) -> np.ndarray | None:
    """Return the matrix that turns row vectors from `source`'s axes into `target`'s, if both are one structure."""
    if source.shape != target.shape or not np.isfinite([source, target]).all():
        return None
    source, target = source - source.mean(axis=0), target - target.mean(axis=0)
    left, _, right = np.linalg.svd(source.T @ target)
    return left @ right if np.abs(source @ left @ right - target).max() < SAME_PLACE else None


def _without_repeats(steps: list[Result | NoFrame]) -> list[Result | NoFrame]:
    """Merge each job's first step with the last of the job before if it repeats it, as frequencies do."""
    kept: list[Result | NoFrame] = []
    renamed: dict[str, str] = {}
    for step in steps:
        if isinstance(step, Result):
            name, last = step.level, kept[-1] if kept else None
            step = replace(step, level=renamed.get(name, name))
            if isinstance(last, Result) and _is_same_task(last, step):
                if abs(last.frame.info["energy"] - step.frame.info["energy"]) < SAME_ENERGY:
                    kept[-1] = replace(max(step, last, key=_has_forces), job=step.job)
                    continue
                # Something changed that the level's name does not show, such as a solvent.
                renamed[name] = f"{name}, from job {step.job}"
                step = replace(step, level=renamed[name])
        kept.append(step)
    return kept


def _is_same_task(first: Result, second: Result) -> bool:
    one, other = first.frame, second.frame
    return (
        first.job != second.job
        and first.level == second.level
        and not (one.unconverged or other.unconverged)
        and all(one.info.get(key) == other.info.get(key) for key in ("charge", "spin"))
        and np.array_equal(one.numbers, other.numbers)
        and np.allclose(one.cell, other.cell)
        and rotation(one.positions, other.positions) is not None
    )


def _has_forces(step: Result) -> bool:
    return "forces" in step.frame.arrays


def _of_one_level(steps: list[Result | NoFrame], head_by: str) -> Steps:
    """Keep the level with the most forces, and the last among equals, since earlier jobs tend to prepare later ones."""
    results = [step for step in steps if isinstance(step, Result)]
    forces = Counter(step.level for step in results if _has_forces(step) or step.frame.lost)
    chosen = max((step.level for step in reversed(results)), key=forces.__getitem__, default="")
    for step in steps:
        if isinstance(step, NoFrame):
            yield step
        elif step.level != chosen and head_by != LEVEL:
            yield _OTHER_LEVEL
        else:
            yield replace(step.frame, info=step.frame.info | ({LEVEL: step.level} if head_by == LEVEL else {}))
