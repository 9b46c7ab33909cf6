"""The folder of a loop. Each stage ends by putting one file in place, so the files alone say where to carry on."""

import contextlib
import itertools
import json
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlip.atomic import write_atomically
from mlip.data.dataset import Dataset
from mlip.errors import TrainingError, UserError
from mlip.learning.labelling import LabelFolder
from mlip.learning.structures import labelled_structure, write_trajectory
from mlip.locks import Busy, Lock
from mlip.models.file import MODEL_NAME
from mlip.training.run_folder import RunFolder

FORMAT_VERSION = 1
_OWN_NAMES = (MODEL_NAME, "checkpoints", "data", "alignment", "rounds.csv", "rounds.png", "round-[0-9]*")


@dataclass(frozen=True)
class Round:
    """Round 0 only trains. In each later one, these appear in the order in which they are listed."""

    number: int
    path: Path
    selected: Path  # the loop's own copy of `to_label`, which the user may label in place
    to_label: Path
    labelled: Path  # for results from elsewhere
    computed: LabelFolder  # for the calculator's
    summary: Path
    new_frames: Path  # in the loop's data
    run: RunFolder

    @property
    def is_trained(self) -> bool:
        return self.run.results.exists()


class LoopFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.model, self.data = path, path / MODEL_NAME, path / "data"
        self.record, self.alignment = path / "learn.json", path / "alignment"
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
            summary=path / ".summary.json",
            new_frames=self.data / f"train-round-{number}.traj",
            run=RunFolder(path / "run"),
        )

    def trained_rounds(self) -> list[Round]:
        return list(itertools.takewhile(lambda one: one.is_trained, map(self.round, itertools.count())))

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
            return {"data": str(record["data"]), "settings": dict(record["settings"])}
        except (KeyError, TypeError) as error:
            raise UserError(f"{self.record} is not the record of a loop; choose a new run_dir") from error

    def write_record(self, fingerprint: str, settings: dict[str, Any]) -> None:
        record = {"format_version": FORMAT_VERSION, "data": fingerprint, "settings": settings}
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
