"""A loop keeps its state in a folder. Each stage ends by placing one file, so the files say where to carry on."""

import itertools
import json
import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ase import Atoms

from mlip.core.errors import UserError
from mlip.core.findings import Finding, stored
from mlip.data.dataset import Dataset
from mlip.models.file.model_file import MODEL_NAME
from mlip.system.liveness import read_note
from mlip.system.owned_folder import OwnedFolder
from mlip.workflows.active_learning.labelling.elsewhere import INPUTS
from mlip.workflows.active_learning.labelling.labeller import LabelFolder
from mlip.workflows.teaching.structures import (
    as_xyz,
    labelled_structure,
    lone_structure,
    read_trajectory,
    write_trajectory,
)
from mlip.workflows.train.run_folder import RunFolder
from mlip.workflows.upgrades import LOOP_VERSION, upgraded_loop

log = logging.getLogger(__name__)

RUNNING, WAITING, CONVERGED, BUDGET = "running", "waiting", "converged", "budget"  # the status in learn.json
_OWN_FOLDERS = ("checkpoints", "data", "alignment", "replaced", "round-[0-9]*")
_OWN_NAMES = (MODEL_NAME, "rounds.csv", "rounds.png", "report.html", *_OWN_FOLDERS)


class Round:
    """A round names its files, in the order in which they appear. Round 0 only trains, on the user's labels."""

    def __init__(self, loop: Path, number: int) -> None:
        self.number, self.path = number, (path := loop / f"round-{number}")
        self.script_run = path / ".script"
        self.selected = path / ".selected.traj"  # the loop's own copy of `to_label`, which the user may label in place
        self.to_label = path / "to_label.xyz"
        self.frames, self.job_script = path / "frames", path / "label.sbatch"  # the same, for a job array
        self.labelled = path / "labelled"  # for results from elsewhere
        self.computed = LabelFolder(path / "computed")  # for the calculator's
        self.controls = LabelFolder(path / "computed" / "controls")  # for its labels of the user's frames
        self.findings, self.summary = path / ".findings.json", path / ".summary.json"
        self.held_out = loop / "data" / f"valid-round-{number}.traj"  # if there are any
        self.new_frames = loop / "data" / f"train-round-{number}.traj"
        self.run = RunFolder(path / "run")

    @property
    def is_trained(self) -> bool:
        return self.run.results.exists()

    @property
    def how_to_redo(self) -> str:
        return f"To redo the round with other frames, move {self.path} and any later rounds out of the loop's folder"

    def structures(self) -> dict[int, Atoms]:
        return dict(enumerate(read_trajectory(self.selected)))

    def labels(self) -> list[Atoms]:
        """Return the frames that it has added to the data, those for training first."""
        return read_trajectory(self.new_frames) + (read_trajectory(self.held_out) if self.held_out.exists() else [])

    def has_job_output(self) -> bool:
        return any(path.name not in INPUTS for path in self.frames.glob("*/*"))

    def has_results(self) -> bool:
        """Return whether the user has put anything in its folder, or has changed the file to label."""
        own = {self.to_label, self.frames, self.job_script, self.labelled, self.computed.path, self.run.path}
        if any(path not in own for folder in (self.path, self.labelled) for path in folder.glob("[!.]*")):
            return True
        return self.to_label.exists() and read_note(self.to_label) != as_xyz(read_trajectory(self.selected))

    def read_findings(self) -> list[Finding]:
        return stored(read_json(self.findings)) if self.findings.exists() else []


class LoopFolder(OwnedFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.model, self.data = path / MODEL_NAME, path / "data"
        self.record, self.alignment = path / "learn.json", LabelFolder(path / "alignment")

    def round(self, number: int) -> Round:
        return Round(self.path, number)

    @property
    def first(self) -> int:
        """Return the number of the first round. With no labels to begin with, there is no round 0."""
        return 0 if (self.data / "train.traj").exists() else 1

    def trained_rounds(self) -> list[Round]:
        return list(itertools.takewhile(lambda one: one.is_trained, map(self.round, itertools.count(self.first))))

    def begun_rounds(self) -> list[Round]:
        """Return the rounds that have selected their frames."""
        return list(itertools.takewhile(lambda one: one.selected.exists(), map(self.round, itertools.count(1))))

    def filled_rounds(self) -> list[Round]:
        """Return the rounds that have added their labels to the data."""
        return list(itertools.takewhile(lambda one: one.new_frames.exists(), self.begun_rounds()))

    def has_published(self, model: bytes) -> bool:
        return self.model.exists() and self.model.read_bytes() == model

    def forget_removed_rounds(self) -> None:
        """Take the labels of rounds that the user has removed out of the data."""
        begun = self.begun_rounds()
        if (later := self.round(len(begun) + 2)).selected.exists():
            raise UserError(f"round {later.number - 1} is gone, and {later.path} builds on it; move that out too")
        kept = {path for one in begun for path in (one.new_frames, one.held_out)}
        for path in sorted(set(self.data.glob("[tv]????-round-*.traj")) - kept):
            self.set_aside(path)

    def discard_last_training(self, changing: Round) -> None:
        """Make ready for a change to a round's labels. Each training takes all labels, so only the last is redone."""
        if changing.new_frames.exists() and (run := self.filled_rounds()[-1].run.path).exists():
            self.set_aside(run)

    def reopen(self, current: Round) -> None:
        """Take the labels of the round in progress out of the data, so that they are gathered again."""
        self.discard_last_training(current)
        self.remove(current.new_frames)
        self.remove(current.held_out)

    def set_aside(self, path: Path) -> None:
        """Move a file or folder to where the loop does not look. Labels are dear, so none is ever deleted."""
        name = "-".join(path.relative_to(self.path).parts)
        self.make_folder(self.path / "replaced")
        self.publish(path, place := _first_free(self.path / "replaced", lambda attempt: f"{attempt}-{name}"))
        log.info("%s is out of date, and is moved to %s", path, place)

    def read_record(self) -> dict[str, Any] | None:
        """Return the loop's record, or None if it is new. Refuse a folder in which a loop would destroy something."""
        if not self.record.exists():
            if taken := [path.name for pattern in _OWN_NAMES for path in self.path.glob(pattern)]:
                raise UserError(f"{self.path} holds {taken[0]}, and is not a loop of mlip learn; choose a new run_dir")
            return None
        try:
            record = upgraded_loop(read_json(self.record))
            if (version := record["format_version"]) > LOOP_VERSION:
                raise UserError(f"{self.path} is a loop of format {version}, from a later mlip; upgrade mlip")
            texts = {key: str(record[key]) for key in ("status", "data")}
            return texts | {key: dict(record[key]) for key in ("settings", "defaults")}
        except (KeyError, TypeError) as error:
            raise UserError(f"{self.record} is not the record of a loop; choose a new run_dir") from error

    def update_record(self, **changes: Any) -> None:
        record = {"format_version": LOOP_VERSION} | (self.read_record() or {"status": RUNNING}) | changes
        self.write(self.record, json.dumps(record, indent=1) + "\n")

    def copy_data(self, dataset: Dataset | None) -> None:
        """Copy each set into a file of its own, so that no later draw can move a test frame into training."""
        if not dataset:
            return self.make_folder(self.data)
        lone = [] if dataset.config.lone_atom_energies else [dataset.isolated]
        sets = {"train": [dataset.train, *lone], "valid": [dataset.valid]}
        for number, (name, frames) in enumerate(dataset.tests.items()):
            name = (name if name.startswith("test") else f"test-{name}").replace("/", "-")
            sets[f"{name}-{number}" if name in sets else name] = [frames]
        with self.drafting(self.data) as draft:
            self.make_folder(draft)
            for name, parts in sets.items():
                if any(map(len, parts)):
                    structures = (labelled_structure(frames, index) for frames in parts for index in range(len(frames)))
                    write_trajectory(self, draft / f"{name}.traj", structures)
            if dataset.config.lone_atom_energies:  # as frames, since the copy has other units than the setting
                atoms = (lone_structure(atom, dataset.conditions) for atom in dataset.statistics.lone_atoms)
                write_trajectory(self, draft / "train-lone-atoms.traj", atoms)

    def write_findings(self, current: Round, findings: Iterable[Finding]) -> None:
        self.write(current.findings, json.dumps({"findings": [one.to_json() for one in findings]}))

    def abandoned(self, current: Round) -> list[Path]:
        """Return the earlier attempts at this round, in which every label failed."""
        return list(self.path.glob(f"{current.path.name}-failed-*"))

    def abandon(self, current: Round) -> Path:
        """Move the round aside, so that it is attempted anew, and return where it is now."""
        self.publish(current.path, place := _first_free(self.path, lambda n: f"{current.path.name}-failed-{n}"))
        return place


def _first_free(folder: Path, name: Callable[[int], str]) -> Path:
    return next(folder / name(number) for number in itertools.count(1) if not (folder / name(number)).exists())


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read ({error}); restore it, or choose a new run_dir") from error
