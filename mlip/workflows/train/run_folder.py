"""A run keeps its files and checkpoints in one folder, which only rank 0 writes. docs/formats.md has the layout."""

import contextlib
import itertools
import json
import logging
import re
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import yaml

from mlip.config.schema import Config
from mlip.core.errors import UserError
from mlip.evaluation.output import RESULTS, refuse_foreign_files, remove_drafts
from mlip.models.file.model_file import MODEL_NAME, ModelFile
from mlip.system.atomic import checksum
from mlip.system.locks import Busy
from mlip.system.owned_folder import OwnedFolder
from mlip.training.progress import Progress
from mlip.workflows.train.record import Record
from mlip.workflows.upgrades import CHECKPOINT_VERSION, upgraded_checkpoint

log = logging.getLogger(__name__)

CLAIM_SECONDS = 3  # to wait for the folder, since a job that was just killed may take a moment to let go
# How the files that a run writes beside its results begin, in any release. train.log is only ever appended to.
_RECORDS = {
    "config.yaml": rb"run_dir: (?s:.*)\nfinetune: (?s:.*)\nparallel:",
    "split.json": rb'\{"seed": \d+, "group_by": ',
    "metrics.csv": rb"\W*step\W+epoch\W+seconds\W+lr\W+train_loss",
}
BEST_NAME, STATE_NAME, MANIFEST_NAME = "best.safetensors", "state.json", "manifest.json"
_DAMAGE = (OSError, ValueError, KeyError, TypeError, AttributeError)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    progress: Progress
    record: Record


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
        if self.checkpoint_folders():  # then the records are the run's, even if they are damaged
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
        hint = "choose a new run_dir (init_from starts from a model)"
        return UserError(f"{self.path} holds {what} but no checkpoint to resume from; {hint}")

    def checkpoint_folders(self) -> list[Path]:
        """Return the folders that are named like checkpoints, the newest first."""
        folders = [path for path in self.checkpoints.glob("step-*") if re.fullmatch(r"step-[0-9]+", path.name)]
        return sorted(folders, key=lambda path: int(path.name[5:]), reverse=True)

    def newest_checkpoint(self) -> Checkpoint | None:
        """Return the newest that is whole. The folder's owner also renames the damaged ones after it."""
        damaged: dict[Path, str] = {}
        for folder in self.checkpoint_folders():
            try:
                checkpoint = _read(folder)
            except UserError:
                raise
            except _DAMAGE as error:
                damaged[folder] = str(error)
                continue
            for bad, cause in damaged.items() if self.is_held else ():
                log.warning("%s is damaged (%s); falling back to %s", bad, cause, folder.name)
                self.remove(aside := bad.with_name(f"damaged-{bad.name}"))
                self.publish(bad, aside)
            return checkpoint
        if causes := "; ".join(f"{folder.name}: {cause}" for folder, cause in damaged.items()):
            hint = "restore one, or choose a new run_dir"
            raise UserError(f"every checkpoint in {self.checkpoints} is damaged ({causes}); {hint}")
        return None

    def glance_at_newest(self) -> Checkpoint | None:
        """Return the newest whose record and model are whole, which is cheap enough for every rank to find out."""
        for folder in self.checkpoint_folders():
            with contextlib.suppress(*_DAMAGE):  # which `newest_checkpoint` reports
                return _read(folder, only=(STATE_NAME, MODEL_NAME))
        return None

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


def _read(folder: Path, only: tuple[str, ...] = ("",)) -> Checkpoint:
    """Read a checkpoint, after checking those of its files whose names begin with one of `only`."""
    manifest = json.loads((folder / MANIFEST_NAME).read_text())
    if (version := manifest["format_version"]) > CHECKPOINT_VERSION:
        limit = f"this mlip reads up to {CHECKPOINT_VERSION}"
        raise UserError(f"{folder} has format version {version}, and {limit}; install a newer mlip")
    for name, expected in manifest["checksums"].items():
        path = folder / Path(name).name
        if name.startswith(only) and (not path.is_file() or checksum(path) != expected):
            raise ValueError(f"{name} is missing or does not match its checksum")
    state = upgraded_checkpoint(json.loads((folder / STATE_NAME).read_text()), version, folder)
    return Checkpoint(folder, Progress(**state["progress"]), Record(**state["record"]))
