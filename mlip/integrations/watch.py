"""Watch dynamics: save the frames of which the model is unsure, and stop there."""

import io
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms

from mlip.core.errors import UserError
from mlip.core.outputs import FORCES_UNCERTAINTY
from mlip.integrations.calculator import MLIPCalculator

log = logging.getLogger(__name__)


class Watch:
    """Observes ASE's dynamics or optimizers: `dynamics.attach(Watch(dynamics, 0.2, file="unsure.xyz"))`.

    limit: in eV/Å, for the force uncertainty of the worst atom. With 0, every frame passes it.
    file: the frames that pass the limit are appended to it as extended XYZ, with no labels.
    stop: end the run at such a frame.

    `steps` lists the steps that have passed the limit, and `worst` is the largest uncertainty so far.
    """

    def __init__(
        self, dynamics: Any, limit: float, *, file: str | os.PathLike[str] | None = None, stop: bool = False
    ) -> None:
        if not (isinstance(limit, int | float | np.number) and limit >= 0 and (limit or not stop)):
            raise UserError(f"limit={limit!r} is not possible; give eV/Å, at least 0, and above 0 in order to stop")
        self._dynamics, self._limit, self._stops = dynamics, limit, stop
        self._atoms: Any = getattr(dynamics, "atoms", None)
        self._atoms = getattr(self._atoms, "atoms", self._atoms)  # those in a filter, as for relaxing a cell
        self._calculator()
        self._file = None if file is None else Path(file).expanduser().absolute()
        if self._file:
            append(self._file, "")  # a file that cannot be written is refused now, and not after hours
        self.steps: list[int] = []
        self.worst = 0.0

    def __call__(self) -> None:
        calculator, step = self._calculator(), self._dynamics.nsteps
        uncertainties = calculator.get_property(FORCES_UNCERTAINTY, self._atoms)
        worst = float(uncertainties.max(initial=0))
        self.worst = max(self.worst, worst)
        if worst <= self._limit:
            return
        self.steps.append(step)
        if self._file:
            state = calculator.states.of_structure(self._atoms, "the structure")
            conditions = calculator.engine.capabilities.conditions.as_info(calculator.head_index, state)
            append(self._file, unlabelled_xyz(self._atoms, uncertainties, step, conditions))
        if self._stops:
            log.warning("stopping at step %d, where an atom's force uncertainty is %.3g eV/Å", step, worst)
            self._dynamics.max_steps = step

    def _calculator(self) -> MLIPCalculator:
        calculator = getattr(self._atoms, "calc", None)
        if not (isinstance(calculator, MLIPCalculator) and FORCES_UNCERTAINTY in calculator.implemented_properties):
            raise UserError("a Watch needs ASE dynamics whose atoms have `calc = model.calculator(uncertainty=True)`")
        return calculator


def unlabelled_xyz(atoms: Any, uncertainties: np.ndarray, step: int, conditions: Mapping[str, Any]) -> str:
    """Format the structure alone as XYZ: dynamics that began on a labelled frame still carries that frame's labels."""
    from ase.io.extxyz import write_extxyz  # ase.io takes a while to import

    info = {**conditions, "MLIP_step": step}
    frame = Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=atoms.pbc, info=info)
    frame.arrays[f"MLIP_{FORCES_UNCERTAINTY}"] = uncertainties
    write_extxyz(text := io.StringIO(), frame)
    return text.getvalue()


def append(file: Path, text: str) -> None:
    """Add the text to the file and close it at once, so that a run that is killed keeps what it found."""
    try:
        with file.open("a", encoding="utf-8") as opened:
            opened.write(text)
    except OSError as error:
        raise UserError(f"cannot write the watch's frames to {file} ({error.strerror}); name another file") from error
