"""The folder of a loop. Each stage ends by putting one file in place, so the files alone say where to carry on."""

import contextlib
import itertools
import json
import logging
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ase import Atoms

from mlip.config.schema import UNREAD
from mlip.core.errors import TrainingError, UserError
from mlip.core.findings import Finding, stored
from mlip.data.dataset import Dataset
from mlip.models.file.model_file import MODEL_NAME
from mlip.system.atomic import write_atomically
from mlip.system.liveness import read_note
from mlip.system.locks import Busy, Lock
from mlip.workflows.active_learning.labelling import LabelFolder
from mlip.workflows.active_learning.structures import as_xyz, labelled_structure, read_trajectory, write_trajectory
from mlip.workflows.train.run_folder import RunFolder

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
# How a loop whose record has no defaults read and split the user's frames.
_FIRST_DEFAULTS = {"data.group_by": None, "data.accept": UNREAD["data.accept"]}
_OWN_NAMES = (MODEL_NAME, "checkpoints", "data", "alignment", "replaced", "rounds.csv", "rounds.png", "round-[0-9]*")


@dataclass(frozen=True)
class Round:
    """Round 0 only trains. In each later one, these appear in the order in which they are listed."""

    number: int
    path: Path
    selected: Path  # the loop's own copy of `to_label`, which the user may label in place
    to_label: Path
    labelled: Path  # for results from elsewhere
    computed: LabelFolder  # for the calculator's
    controls: LabelFolder  # for its labels of the user's frames, if the others are in doubt
    findings: Path
    summary: Path
    new_frames: Path  # in the loop's data
    run: RunFolder

    @property
    def is_trained(self) -> bool:
        return self.run.results.exists()

    @property
    def how_to_redo(self) -> str:
        return f"To redo the round with other frames, move {self.path} and any later rounds out of the loop's folder"

    def structures(self) -> dict[int, Atoms]:
        return dict(enumerate(read_trajectory(self.selected)))

    def has_results(self) -> bool:
        """Return whether the user has put anything in its folder, or has changed the file to label."""
        own = {self.to_label, self.labelled, self.computed.path, self.run.path}
        if any(path not in own for folder in (self.path, self.labelled) for path in folder.glob("[!.]*")):
            return True
        return self.to_label.exists() and read_note(self.to_label) != as_xyz(read_trajectory(self.selected))

    def read_findings(self) -> list[Finding]:
        return stored(read_json(self.findings)) if self.findings.exists() else []

    def write_findings(self, findings: Iterable[Finding]) -> None:
        write_atomically(self.findings, json.dumps({"findings": [one.to_json() for one in findings]}))


class LoopFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.model, self.data = path, path / MODEL_NAME, path / "data"
        self.record, self.alignment = path / "learn.json", LabelFolder(path / "alignment")
        self._lock = Lock(path / ".lock")

    def round(self, number: int) -> Round:
        path = self.path / f"round-{number}"
        return Round(
            number,
            path,
            selected=path / ".selected.traj",
            to_label=path / "to_label.xyz",
            labelled=path / "labelled",
            computed=LabelFolder(path / "computed"),
            controls=LabelFolder(path / "computed" / "controls"),
            findings=path / ".findings.json",
            summary=path / ".summary.json",
            new_frames=self.data / f"train-round-{number}.traj",
            run=RunFolder(path / "run"),
        )

    def trained_rounds(self) -> list[Round]:
        return list(itertools.takewhile(lambda one: one.is_trained, map(self.round, itertools.count())))

    def begun_rounds(self) -> list[Round]:
        """Return the rounds that have selected their frames."""
        return list(itertools.takewhile(lambda one: one.selected.exists(), map(self.round, itertools.count(1))))

    def filled_rounds(self) -> list[Round]:
        """Return the rounds that have added their labels to the data."""
        return list(itertools.takewhile(lambda one: one.new_frames.exists(), self.begun_rounds()))

    def forget_removed_rounds(self) -> None:
        """Take the labels of rounds that the user has removed out of the data."""
        begun = self.begun_rounds()
        if (later := self.round(len(begun) + 2)).selected.exists():
            raise UserError(f"round {later.number - 1} is gone, and {later.path} builds on it; move that out too")
        for path in sorted(set(self.data.glob("train-round-*.traj")) - {one.new_frames for one in begun}):
            self.set_aside(path)

    def discard_last_training(self, changing: Round) -> None:
        """Make ready for a change to a round's labels. Each training takes all labels, so only the last is redone."""
        if changing.new_frames.exists() and (run := self.filled_rounds()[-1].run.path).exists():
            self.set_aside(run)

    def reopen(self, current: Round) -> None:
        """Take the labels of the round in progress out of the data, so that they are gathered again."""
        self.discard_last_training(current)
        current.new_frames.unlink()

    def set_aside(self, path: Path) -> None:
        """Move it to where the loop does not look. Labels are dear, so none is ever deleted."""
        self.confirm()
        name = "-".join(path.relative_to(self.path).parts)
        (self.path / "replaced").mkdir(exist_ok=True)
        places = (self.path / "replaced" / f"{attempt}-{name}" for attempt in itertools.count(1))
        log.info("%s is out of date, and is moved to %s", path, path.rename(next(p for p in places if not p.exists())))

    def read_record(self) -> dict[str, Any] | None:
        """None for a new loop. Refuses a folder in which a loop would destroy something."""
        if not self.record.exists():
            if taken := [path.name for pattern in _OWN_NAMES for path in self.path.glob(pattern)]:
                raise UserError(f"{self.path} holds {taken[0]}, and is not a loop of mlip learn; choose a new run_dir")
            return None
        try:
            record = read_json(self.record)
            if (version := record["format_version"]) > FORMAT_VERSION:
                raise UserError(f"{self.path} is a loop of format {version}, from a later mlip; upgrade mlip")
            defaults = dict(record.get("defaults", _FIRST_DEFAULTS))
            return {"data": str(record["data"]), "settings": dict(record["settings"]), "defaults": defaults}
        except (KeyError, TypeError) as error:
            raise UserError(f"{self.record} is not the record of a loop; choose a new run_dir") from error

    def write_record(self, fingerprint: str, settings: dict[str, Any], defaults: dict[str, Any]) -> None:
        record = {"format_version": FORMAT_VERSION, "data": fingerprint, "settings": settings, "defaults": defaults}
        write_atomically(self.record, json.dumps(record, indent=1) + "\n")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The lock of a killed job is taken over, so it never blocks its resume."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(timeout=3)  # a job that was just killed may take a moment
        except Busy:
            raise UserError(f"another job is at work in {self.path}; wait for it, or choose a new run_dir") from None
        except OSError as error:
            raise UserError(f"cannot write in {self.path} ({error}); set run_dir") from error
        with self._lock:
            yield

    def confirm(self) -> None:
        if self._lock.is_lost:
            raise TrainingError(
                f"{self.path} was removed or moved while this job worked in it, or taken over while this job was "
                "suspended; this job stops"
            )

    def copy_data(self, dataset: Dataset) -> None:
        """Each set becomes a file of its own, so that no later draw can move a test frame into training."""
        draft = self.path / ".data.partial"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        sets = {"train": [dataset.train, dataset.isolated], "valid": [dataset.valid]}
        for number, (name, frames) in enumerate(dataset.tests.items()):
            name = (name if name.startswith("test") else f"test-{name}").replace("/", "-")
            sets[f"{name}-{number}" if name in sets else name] = [frames]
        for name, parts in sets.items():
            if any(map(len, parts)):
                structures = (labelled_structure(frames, index) for frames in parts for index in range(len(frames)))
                write_trajectory(draft / f"{name}.traj", structures)
        self.confirm()
        draft.rename(self.data)

    def abandoned(self, current: Round) -> list[Path]:
        """Earlier attempts at this round, in which every label failed."""
        return list(self.path.glob(f"{current.path.name}-failed-*"))

    def abandon(self, current: Round) -> Path:
        names = (self.path / f"{current.path.name}-failed-{attempt}" for attempt in itertools.count(1))
        return current.path.rename(next(path for path in names if not path.exists()))


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read ({error}); restore it, or choose a new run_dir") from error
