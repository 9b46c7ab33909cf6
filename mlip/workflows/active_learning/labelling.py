"""Label frames with an ASE calculator. Each label is on disk the moment that it exists, so a stop costs none."""

import contextlib
import logging
import traceback
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ase import Atoms
from ase.io.extxyz import read_extxyz

from mlip.core.errors import Stopped, TrainingError, UserError
from mlip.core.quantities import FORCES
from mlip.system.liveness import read_note
from mlip.system.owned_folder import OwnedFolder
from mlip.system.signals import stop_request
from mlip.workflows.teaching.calculators import computed_labels, described
from mlip.workflows.teaching.structures import agree, as_xyz, with_labels

log = logging.getLogger(__name__)

MOST_DEATHS = 3  # of the job while it labels one frame. After those, the frame is taken for the cause


@dataclass(frozen=True)
class LabelFolder:
    """Each frame has a file here: `frame-0007.xyz` with its labels, or `frame-0007.failed` with the reason."""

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
    calculator: Any
    wanted: Collection[str]  # the labels of the user's frames. Energy and forces are always asked for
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
        due = [index for index in structures if not (folder.file(index).exists() or folder.failure(index))]
        for number, index in enumerate(due, 1):
            with stop_request().postponed():  # a signal must not come between a result and its file
                failure = self._label(structures[index], index, folder)
            if failure:
                log.warning("frame %d is skipped: %s. See %s", index, failure, folder.file(index, ".failed"))
            else:
                log.info("Labelled frame %d (%d of %d)", index, number, len(due))

    def _label(self, atoms: Atoms, index: int, folder: LabelFolder) -> str:
        """Label one frame, and return why that failed, or "" if it did not."""
        # A line for each start, which only the death of the process leaves behind.
        begun, failure = folder.path / f".begun-{index}", ""
        earlier = read_note(begun)
        self.owner.write(begun, earlier + "begun\n")
        try:
            if len(earlier.splitlines()) >= MOST_DEATHS:
                raise RuntimeError(f"the job died {MOST_DEATHS} times while it labelled this frame")
            labels = computed_labels(self.calculator, atoms, self.wanted)
        except Stopped:
            self.owner.remove(begun)
            raise
        except (Exception, SystemExit) as error:
            if stop_request().is_set():  # a scheduler signals the DFT code too, and that is no fault of the frame
                self.owner.remove(begun)
                stop_request().raise_if_set()
            failure = described(error)
            self.owner.write(folder.file(index, ".failed"), f"{failure}\n\n{traceback.format_exc()}")
            with contextlib.suppress(Exception):  # so that the next frame does not start from the wreck
                self.calculator.reset()
        else:
            if (count := len(labels[FORCES.name])) != len(atoms):
                self.owner.remove(begun)
                folder.mark_refused(self.owner)
                raise UserError(
                    f"the calculator gave {count} forces for the {len(atoms)} atoms of frame {index}, as it would by "
                    "repeating an earlier result. Correct it and repeat the command, and the new labels count"
                )
            self.owner.write(folder.file(index), as_xyz([with_labels(atoms, labels)]))
        self.owner.remove(begun)
        return failure


def _read(file: Path) -> Atoms:
    try:
        with file.open(encoding="utf-8") as text:
            atoms = next(read_extxyz(text, 0))
        return with_labels(atoms, atoms.calc.results)
    except Exception as error:  # a parser meets a damaged file with any error
        raise UserError(f"{file} is damaged ({described(error)}); remove it to have it computed again") from error
