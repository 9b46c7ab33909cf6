"""Read CASTEP's .geom and .md files, which are in atomic units.

ASE's reader depends on their blank lines, and takes the stress of MD, which holds the atoms' motion, as a label.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from ase import units

from mlip.readers.codes.scanning import Scanner, Step, mask_from_zeros
from mlip.readers.lines import open_lines
from mlip.readers.raw import UnfinishedStep, until_error

_TAGGED = re.compile(r"(.*\s)<-- *(\w+)\s*")
_COLUMNS = {"E": 2, "h": 3, "S": 3, "R": 3, "F": 3}  # energy, cell, stress, positions and forces
_NOISE = 0.03  # a share of the forces; the error of the trapezoid rule is about 0.01 at a usual time step
_KICKED = (
    "the forces of the .md file are not used, since a Langevin thermostat adds its noise to them, and the energies "
    "do not rule that out; put the run's .castep file beside it, which has the forces of each step"
)

Block = dict[str, list[list[float]]]  # a step's rows, by tag


def read_trajectory(path: str | Path) -> Iterator[Step]:
    is_noisy = _may_hold_noise(path)
    for step in map(_step, _whole_blocks(path)):
        yield replace(step, forces=None, move_mask=None, lost=_KICKED) if is_noisy else step


def _may_hold_noise(path: str | Path) -> bool:
    """Tell from the energies whether the forces of MD are their gradients, since the file names no thermostat."""
    dynamics = map(_step, itertools.takewhile(lambda block: block["V"], _whole_blocks(path)))
    errors, _ = until_error(itertools.starmap(_error_of_work, itertools.pairwise(dynamics)))  # judged up to a fault
    return bool(errors) and not np.median(errors) < _NOISE


def _error_of_work(old: Step, new: Step) -> float:
    """Return how far the work misses the change of the energy, as a share of what forces of this size usually do."""
    before, after = old.frame(), new.frame()
    if not np.array_equal(before.cell, after.cell):  # the work of the stress is not known
        return np.inf
    forces, move = (before.arrays["forces"] + after.arrays["forces"]) / 2, after.positions - before.positions
    work = np.vdot(forces, move)
    usual = max(np.linalg.norm(forces) * np.linalg.norm(move) / np.sqrt(move.size), abs(work), 1e-6)
    return float(abs(after.info["energy"] - before.info["energy"] + work) / usual)


def _whole_blocks(path: str | Path) -> Iterator[Block]:
    with open_lines(path, "<-- E") as lines:
        scanner, atoms = Scanner(lines), 0
        for block, is_last in _blocks(scanner):
            atoms = atoms or len(block["R"])
            counts = [len(block[tag]) for tag in "EhRF"]
            if not atoms or counts != [1, 3, atoms, atoms] or len(block["S"]) not in (0, 3):
                if is_last and len(block["F"]) < max(atoms, 1):
                    raise UnfinishedStep()
                raise lines.error("the step that ends here has too few or too many lines")
            yield block


def _blocks(scanner: Scanner) -> Iterator[tuple[Block, bool]]:
    """Yield each step's rows, and whether the file ends there."""
    block: Block = defaultdict(list)
    while (line := scanner.take()).endswith("\n"):
        if not (match := _TAGGED.fullmatch(line)):  # the header, or the time
            continue
        text, tag = match.groups()
        if tag == "E" and block["E"] + block["h"]:
            yield block, False
            block = defaultdict(list)
        if tag in ("R", "F"):
            kind, _, text = [*text.split(None, 2), "", "", ""][:3]
            block[f"{tag} elements"].append([scanner.element(kind)])
        block[tag].append(scanner.lines.values(text, _COLUMNS[tag]) if tag in _COLUMNS else [])
    yield block, True


def _step(block: Block) -> Step:
    is_dynamics = block["V"] or block["T"]
    forces = units.Hartree / units.Bohr * np.array(block["F"])
    return Step(
        numbers=np.array(block["R elements"]).ravel(),
        positions=units.Bohr * np.array(block["R"]),
        cell=units.Bohr * np.array(block["h"]),
        energy=units.Hartree * block["E"][0][0],
        forces=forces,
        move_mask=mask_from_zeros(forces),
        stress=units.Hartree / units.Bohr**3 * np.array(block["S"]) if block["S"] and not is_dynamics else None,
    )
