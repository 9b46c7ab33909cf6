"""Label one frame in a folder of its own. This runs in a worker, and the files are all that the loop hears of it."""

import contextlib
import traceback
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms

from mlip.config.learning import LearnConfig
from mlip.config.schema import CalculatorConfig, DataConfig
from mlip.core.errors import UserError
from mlip.evaluation.properties.shapes import has_vacuum
from mlip.readers.discovery.files import find_sources
from mlip.readers.raw import RawFrame
from mlip.system.atomic import write_atomically
from mlip.system.liveness import read_note
from mlip.workflows.teaching.calculators import computed_labels, described, make_calculator
from mlip.workflows.teaching.structures import as_xyz, with_labels

# An error is likely to come again, and may have taken hours. A job that died has more often had bad luck.
MOST_ERRORS, MOST_TRIES = 2, 3

_made: dict[str, Any] = {}  # the last calculator, since a foundation model takes longer to load than to label a frame


@dataclass(frozen=True)
class Task:
    atoms: Atoms
    folder: Path  # absolute. It gets a subfolder for each try, and the labels go beside it
    calculator: CalculatorConfig
    wanted: Collection[str]  # the labels to ask for, beside energy and forces

    @property
    def result(self) -> Path:
        return self.folder.with_suffix(".xyz")

    def tries(self) -> list[Path]:
        return sorted(self.folder.glob("try-*"))

    def failure(self) -> str:
        """Return why the frame is given up, or "" if it deserves another try."""
        errors = list(filter(None, (read_note(one / ".error") for one in self.tries())))
        if len(errors) < MOST_ERRORS and len(self.tries()) < MOST_TRIES:
            return ""
        return errors[-1] if errors else f"the job died {MOST_TRIES} times while it labelled this frame"

    def begin(self) -> Path:
        self.folder.mkdir(exist_ok=True)
        (place := self.folder / f"try-{len(self.tries()) + 1}").mkdir()
        return place

    def compute(self, place: Path | None = None) -> None:
        """Write the labels, or else the error into the folder of this try."""
        if self.result.exists():  # a scheduler may start a job again
            return
        place = place or self.begin()
        try:
            calculator = _calculator(self.calculator)  # here, where relative paths still hold
            calculator.directory = place
            with contextlib.chdir(place):
                labels = computed_labels(calculator, self.atoms, self.wanted)
            if (count := len(labels["forces"])) != len(self.atoms):
                raise ValueError(f"the calculator gave {count} forces for {len(self.atoms)} atoms")
            if why := _why_unconverged(calculator, place):
                raise RuntimeError(why)
        except (Exception, SystemExit) as error:
            _made.clear()  # so that the next frame does not start from the wreck
            write_atomically(place / ".error", f"{described(error)}\n\n{traceback.format_exc()}")
        else:
            write_atomically(self.result, as_xyz([with_labels(self.atoms, labels)]))


def calculator_for(learn: LearnConfig, atoms: Atoms) -> CalculatorConfig:
    """Return the calculator's options for this cell, with the k-points that `learn.kspacing` asks for."""
    options = dict(learn.calculator_options)
    if learn.kspacing:
        counts = np.ceil(2 * np.pi * atoms.cell.reciprocal().lengths() / learn.kspacing)
        options["kpts"] = np.where(has_vacuum(atoms), 1, counts).astype(int).tolist()
    return CalculatorConfig(learn.calculator, options)


def _calculator(config: CalculatorConfig) -> Any:
    if (key := repr(config)) not in _made:
        _made.clear()
        _made[key] = make_calculator(config, "learn")
    return _made[key]


def _why_unconverged(calculator: Any, place: Path) -> str:
    """Ask the calculator, and then the output of its code, since most calculators pass on whatever it printed last."""
    if False in (getattr(calculator, "converged", None), getattr(calculator, "results", {}).get("converged")):
        return "the calculation did not converge"
    with contextlib.suppress(UserError):  # no output that mlip can read
        for source in find_sources(str(place))[0]:
            for step in source.read(DataConfig()) if source.format.is_output else ():
                if isinstance(step, RawFrame) and step.unconverged:
                    return f"{source.name}: {step.unconverged}"
    return ""
