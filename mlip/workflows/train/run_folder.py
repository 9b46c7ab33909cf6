"""A run keeps its files in one folder, which only rank 0 makes, owns and writes."""

import itertools
import time
from dataclasses import asdict
from pathlib import Path

import yaml

from mlip.config.schema import Config
from mlip.core.errors import UserError
from mlip.evaluation.output import RESULTS, refuse_foreign_files, remove_drafts
from mlip.models.file.model_file import MODEL_NAME, ModelFile
from mlip.system.locks import Busy
from mlip.system.owned_folder import OwnedFolder
from mlip.workflows.train.checkpoints import BEST_NAME, Checkpoint, checkpoint_folders

CLAIM_SECONDS = 3  # to wait for the folder, since a job that was just killed may take a moment to let go
# How the files that a run writes beside its results begin, in any release. train.log is only ever appended to.
_RECORDS = {
    "config.yaml": rb"run_dir: (?s:.*)\nfinetune: (?s:.*)\nparallel:",
    "split.json": rb'\{"seed": \d+, "group_by": ',
    "metrics.csv": rb"\W*step\W+epoch\W+seconds\W+lr\W+train_loss",
}


def make_run_folder(run_dir: str | None) -> Path:
    """Make the named folder, or a new one under runs/ that no other job has."""
    stamp = time.strftime("%Y-%m-%d_%H-%M-%S")
    for attempt in itertools.count(1):
        path = Path(run_dir or (f"runs/{stamp}" if attempt == 1 else f"runs/{stamp}_{attempt}")).expanduser()
        try:
            path.mkdir(parents=True, exist_ok=bool(run_dir))
            break
        except OSError as error:
            if run_dir or not path.is_dir():
                raise UserError(f"cannot make the run folder {path} ({error}); set run_dir") from error
    return path


def claimed(folder: OwnedFolder, activity: str) -> OwnedFolder:
    """Take the folder that `run_dir` names, or refuse since another job is at this `activity` in it."""
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
        return folder.acquire(CLAIM_SECONDS)
    except Busy:
        raise UserError(f"another job is {activity} in {folder.path}; wait for it, or choose a new run_dir") from None
    except OSError as error:
        raise UserError(f"cannot write in {folder.path} ({error}); set run_dir") from error


class RunFolder(OwnedFolder):
    def __init__(self, path: Path | str) -> None:
        super().__init__(path := Path(path).expanduser())
        self.model, self.checkpoints, self.history = path / MODEL_NAME, path / "checkpoints", path / "metrics.csv"
        self.results = path / "metrics.json"  # written when the run ends, after everything else
        # This exists from a run's start to its first checkpoint: only then may a new start replace the model.
        self.unsaved = self.checkpoints / ".none-yet"

    def check(self) -> None:
        """Refuse a folder in which training would destroy something. Write nothing."""
        if any(path.exists() and not path.is_dir() for path in (self.path, self.checkpoints)):
            raise UserError(f"cannot make the run folder {self.checkpoints} (a file is in the way); set run_dir")
        if checkpoint_folders(self.checkpoints):  # then the records are the run's, even if they are damaged
            return refuse_foreign_files(self.path, RESULTS, "run_dir")
        has_begun = self.unsaved.exists() or (self.path / "train.log").exists()
        if self.model.exists() and not self.unsaved.exists():
            raise self._unresumable("a model")
        # Where no run has begun, a file that looks like a record is the user's copy of one.
        records = _RECORDS if has_begun else dict.fromkeys(_RECORDS, rb"(?!)")
        refuse_foreign_files(self.path, records | RESULTS, "run_dir")
        if self.results.exists():
            raise self._unresumable("results")

    def _unresumable(self, what: str) -> UserError:
        return UserError(
            f"{self.path} holds {what} but no checkpoint to resume from; choose a new run_dir "
            "(init_from starts from a model)"
        )

    def rewind(self, checkpoint: Checkpoint | None) -> None:
        """Put the model back to what it was at `checkpoint`, or make the folder ready for a new run."""
        self.make_folder(self.checkpoints)
        self.remove(self.results)
        remove_drafts(self.path, older_than=0)
        if checkpoint is None:
            return self.append(self.unsaved, "")
        self.remove(self.unsaved)
        if checkpoint.progress.has_best:
            self.write(self.model, (checkpoint.folder / BEST_NAME).read_bytes())

    def write_model(self, model: ModelFile, path: Path | None = None) -> None:
        """Write a model file, by default as the run's best."""
        with self.drafting(path or self.model) as draft:
            model.save(draft)

    def write_config(self, config: Config) -> None:
        self.write(self.path / "config.yaml", yaml.safe_dump(asdict(config), sort_keys=False, allow_unicode=True))
