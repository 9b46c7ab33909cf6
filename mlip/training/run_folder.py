"""The folder of a run. Only rank 0 makes, locks and writes it."""

import contextlib
import itertools
import time
from pathlib import Path

from filelock import FileLock, Timeout

from mlip.atomic import write_atomically
from mlip.errors import UserError
from mlip.models.file import MODEL_NAME
from mlip.training.checkpoints import BEST_NAME, Checkpoint


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.model, self.checkpoints = path, path / MODEL_NAME, path / "checkpoints"
        self.results = path / "metrics.json"  # written when the run ends, after everything else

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

    def locked(self) -> contextlib.AbstractContextManager[object]:
        """The kernel drops the lock with its process, so a killed job never blocks its resume."""
        try:
            return FileLock(self.path / ".lock").acquire(timeout=3)  # a job that was just killed may take a moment
        except Timeout:
            raise UserError(f"another job is training in {self.path}; wait for it, or choose a new run_dir") from None
        except OSError as error:
            raise UserError(f"cannot write in {self.path} ({error}); set run_dir") from error

    def rewind(self, checkpoint: Checkpoint | None) -> None:
        """Put the model back to what it was at `checkpoint`, or make the folder ready for a new run."""
        if checkpoint is None and (self.results.exists() or (self.model.exists() and not self.checkpoints.exists())):
            raise UserError(
                f"{self.path} holds results but no checkpoint to resume from; choose a new run_dir "
                "(init_from starts from its model)"
            )
        self.checkpoints.mkdir(exist_ok=True)
        self.results.unlink(missing_ok=True)
        if checkpoint and checkpoint.progress.best_step:
            write_atomically(self.model, (checkpoint.folder / BEST_NAME).read_bytes())
