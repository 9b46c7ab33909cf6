"""Read a CASTEP run: its .castep file, completed by the .geom or .md file of the same seed."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from mlip.readers.codes.castep.output import IMAGES, MIXTURE, Result, read_log
from mlip.readers.codes.castep.trajectory import read_trajectory
from mlip.readers.codes.scanning import Step, beside
from mlip.readers.compression import plain_name
from mlip.readers.limits import open_text
from mlip.readers.raw import Format, NoFrame, Steps, UnfinishedStep, until_error

_BANNER = r"\| +CCC +AA +SSS +TTTTT"
_TRAJECTORY = r"\d +<-- E\s"
_PRINTED = 10**6  # a .castep file has fractional coordinates to six decimals


def read_castep(path: str) -> Steps:
    if _is_trajectory(Path(path)):
        yield from (step.frame() for step in read_trajectory(path))
        return
    results, cut = until_error(read_log(path), UnfinishedStep)  # those before a cut are kept
    try:
        _complete(results, (step for file in _trajectories(Path(path)) for step in read_trajectory(file)))
    except UnfinishedStep as error:
        cut = error
    yield from (result if isinstance(result, NoFrame) else result.frame() for result in results)
    if cut:
        raise cut


def _complete(results: list[Result], trajectory: Iterator[Step]) -> None:
    """Fill in the forces that an optimisation prints only in its trajectory, which knows nothing of convergence.

    Steps are matched by structure, since the .castep file also has trial steps and earlier runs.
    """
    if MIXTURE in results or IMAGES in results:
        return
    printed, last = defaultdict(list), Step()
    for result in results:
        if isinstance(result, Step):
            printed[_site_key(result)].append(result)
            last = result
    finite_basis = 0.0  # the correction that only the trajectory's energies have
    for step in trajectory:
        assert step.energy is not None
        twin = next((other for other in reversed(printed[_site_key(step)]) if _have_one_cell(step, other)), None)
        if twin is None:
            results.append(replace(step, state=last.state, energy=step.energy - finite_basis))
            continue
        finite_basis = step.energy - (twin.energy or step.energy)
        if twin.forces is None:
            twin.forces, twin.move_mask, twin.lost = step.forces, step.move_mask, step.lost


def _have_one_cell(first: Step, second: Step) -> bool:
    assert first.cell is not None and second.cell is not None
    return np.allclose(first.cell, second.cell, rtol=0, atol=1e-5)


def _site_key(step: Step) -> bytes:
    assert step.cell is not None and step.positions is not None
    with np.errstate(all="ignore"):
        fractions = np.nan_to_num(step.positions) @ np.linalg.pinv(np.nan_to_num(step.cell))
        return (np.rint(fractions * _PRINTED).astype(np.int64) % _PRINTED).tobytes()


def _is_trajectory(path: Path) -> bool:
    with open_text(path) as file:
        return "<-- E" in file.read(4096)


def _trajectories(path: Path) -> list[Path]:
    seed, _, ending = plain_name(path).rpartition(".")
    found = [beside(path, seed, other) for other in (".geom", ".md")] if ending.lower() == "castep" else []
    return [file for file in found if file and _is_trajectory(file)]  # .md may be Markdown


FORMAT = Format(
    "castep",
    "CASTEP output",
    read_castep,
    names=r".+\.castep",
    content=("", rf"{_BANNER}|{_TRAJECTORY}(?s:.*)<-- h"),
    companions=_trajectories,
    is_output=True,
)
