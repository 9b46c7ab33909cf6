"""The folder of a run. Only rank 0 makes, locks and writes it."""

import contextlib
import itertools
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from mlip.core.errors import TrainingError, UserError
from mlip.evaluation.output import RESULTS, refuse_foreign_files, remove_drafts
from mlip.models.file.model_file import MODEL_NAME, ModelFile
from mlip.system.atomic import write_atomically
from mlip.system.locks import Busy, Lock
from mlip.training.checkpoints import BEST_NAME, Checkpoint, checkpoint_folders

# How the files that a run writes beside its results begin, in any release. train.log is only ever appended to.
_RECORDS = {
    "config.yaml": rb"run_dir: (?s:.*)\nfinetune: (?s:.*)\nparallel:",
    "split.json": rb'\{"seed": \d+, "group_by": ',
    "metrics.csv": rb"\W*step\W+epoch\W+seconds\W+lr\W+train_loss",
}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.model, self.checkpoints = path, path / MODEL_NAME, path / "checkpoints"
        self.results = path / "metrics.json"  # written when the run ends, after everything else
        # There from a run's start to its first checkpoint: only then may a new start replace the model.
        self.unsaved = self.checkpoints / ".none-yet"
        self._owner, self._token = path / ".owner", uuid.uuid4().hex

    @classmethod
    def create(cls, run_dir: str | None) -> "RunFolder":
        """The named folder, or a new one under runs/ that no other job has."""
        stamp = time.strftime("%Y-%m-%d_%H-%M-%S")
        for attempt in itertools.count(1):
            path = Path(run_dir or (f"runs/{stamp}" if attempt == 1 else f"runs/{stamp}_{attempt}")).expanduser()
            try:
                path.mkdir(parents=True, exist_ok=bool(run_dir))
                break
            except OSError as error:
                if run_dir or not path.is_dir():
                    raise UserError(f"cannot make the run folder {path} ({error}); set run_dir") from error
        return cls(path)

    def check(self) -> None:
        """Refuse a folder in which training would destroy something. Reads only."""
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

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The lock of a killed job is taken over, so it never blocks its resume."""
        try:
            lock = Lock(self.path / ".lock").acquire(timeout=3)  # a job that was just killed may take a moment
        except Busy:
            raise UserError(f"another job is training in {self.path}; wait for it, or choose a new run_dir") from None
        except OSError as error:
            raise UserError(f"cannot write in {self.path} ({error}); set run_dir") from error
        with lock:
            self.check()
            write_atomically(self._owner, self._token)
            try:
                yield
            except OSError:
                self.confirm()  # which is the better explanation, if it fails
                raise
            finally:
                with contextlib.suppress(TrainingError, OSError):
                    self.confirm()
                    self._owner.unlink()

    def confirm(self) -> None:
        """Before each write. The lock is of no use once its file has been removed, or another job has taken it over."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if self._owner.read_text() == self._token:
                return
        raise TrainingError(
            f"{self.path} was removed or moved while this job trained in it, or taken over while this job was "
            "suspended, and may be another job's now; this job stops, and writes nothing more there"
        )

    def keep(self, model: ModelFile) -> None:
        """As the best so far. Drafted first, so that however long the job pauses, it cannot land in a new folder."""
        self.confirm()
        model.save(draft := self.path / f".{MODEL_NAME}.draft")
        self.confirm()
        draft.replace(self.model)

    def rewind(self, checkpoint: Checkpoint | None) -> None:
        """Put the model back to what it was at `checkpoint`, or make the folder ready for a new run."""
        self.checkpoints.mkdir(exist_ok=True)
        self.results.unlink(missing_ok=True)
        remove_drafts(self.path, older_than=0)
        if checkpoint is None:
            self.unsaved.touch()
            return
        self.unsaved.unlink(missing_ok=True)
        if checkpoint.progress.has_best:
            write_atomically(self.model, (checkpoint.folder / BEST_NAME).read_bytes())
