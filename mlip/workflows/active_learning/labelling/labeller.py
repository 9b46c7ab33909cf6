"""Label frames with an ASE calculator. Each label is on disk the moment that it exists, so a stop costs none."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from ase import Atoms
from ase.io.extxyz import read_extxyz

from mlip.config.learning import LearnConfig
from mlip.core.errors import TrainingError, UserError
from mlip.system.liveness import read_note
from mlip.system.owned_folder import OwnedFolder
from mlip.system.signals import stop_request
from mlip.workflows.active_learning.labelling.executors import Processes, Slurm
from mlip.workflows.active_learning.labelling.task import Task, calculator_for
from mlip.workflows.teaching.calculators import described
from mlip.workflows.teaching.structures import agree, with_labels

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LabelFolder:
    """A frame is computed in `frame-0007/`, and gets `frame-0007.xyz`, or `frame-0007.failed` with the reason."""

    path: Path

    def file(self, index: int, suffix: str = ".xyz") -> Path:
        return self.path / f"frame-{index:04d}{suffix}"

    def labelled(self, structures: Mapping[int, Atoms]) -> dict[int, Atoms]:
        """Return those of the structures that have labels here, with them."""
        files = {index: self.file(index) for index in structures}
        return {n: with_labels(structures[n], _read(file).calc.results) for n, file in files.items() if file.exists()}

    @property
    def signature(self) -> Path:
        return self.path / ".calculator"

    def mark_refused(self, owner: OwnedFolder) -> None:
        """Have the next command test these labels, since a calculator can be corrected under the same name."""
        if self.path.exists():
            owner.write(self.signature, "refused")

    def failure(self, index: int) -> str:
        """Return why the frame failed, or "" if it has not."""
        return read_note(self.file(index, ".failed")).partition("\n")[0]


@dataclass(frozen=True)
class Labeller:
    learn: LearnConfig
    executor: Processes | Slurm
    wanted: Collection[str]  # the labels to ask for, beside energy and forces
    owner: OwnedFolder  # of all the folders that it writes in
    identity: str = ""  # changes with the calculator's name and options

    def sign(self, folder: LabelFolder) -> None:
        self.owner.write(folder.signature, self.identity)

    def answers_for(self, folder: LabelFolder, is_doubted: bool = False) -> bool:
        """Return whether the labels in `folder` are those that this calculator gives.

        Many options, such as a number of cores, change no result. So one frame is computed again, to find out.
        """
        if not (files := sorted(folder.path.glob("frame-*.xyz"))):
            return True
        if is_doubted or read_note(folder.signature) not in ("", self.identity):
            log.info("Computing %s again, to see whether the calculator has changed", files[-1])
            kept, trial = _read(files[-1]), LabelFolder(folder.path / ".trial")
            self.owner.remove(trial.path)
            self.label_all({0: kept}, trial)
            if failure := trial.failure(0):
                raise TrainingError(
                    f"the calculator now fails on {files[-1]}, with {failure}; mend it, or remove that file"
                )
            if not agree(kept, _read(trial.file(0))):
                return False
        self.sign(folder)
        return True

    def label_all(self, structures: Mapping[int, Atoms], folder: LabelFolder) -> None:
        """Label those of the structures, given by their index, that have neither a label nor a failure in `folder`."""
        self.owner.make_folder(folder.path)
        self.sign(folder)
        due = {
            index: Task(atoms, folder.file(index, "").absolute(), calculator_for(self.learn, atoms), self.wanted)
            for index, atoms in structures.items()
            if not (folder.file(index).exists() or folder.failure(index))
        }
        count, done = len(due), 0
        while due := {index: task for index, task in due.items() if not self._is_over(task, index, folder)}:
            with stop_request().postponed():  # the executor looks for a signal itself, and then ends its workers
                for task in self.executor.run(list(due.values())):
                    if task.result.exists():
                        log.info("Labelled %s (%d of %d)", task.folder.name, done := done + 1, count)

    def _is_over(self, task: Task, index: int, folder: LabelFolder) -> bool:
        if task.result.exists():
            return True
        if failure := task.failure():
            self.owner.write(note := folder.file(index, ".failed"), failure)
            log.warning("frame %d is skipped: %s. See %s", index, folder.failure(index), note)
        return bool(failure)


def _read(file: Path) -> Atoms:
    try:
        with file.open(encoding="utf-8") as text:
            atoms = next(read_extxyz(text, 0))
        return with_labels(atoms, atoms.calc.results)
    except Exception as error:  # a parser meets a damaged file with any error
        raise UserError(f"{file} is damaged ({described(error)}); remove it to have it computed again") from error
