"""`checkpoints/step-N`: complete or absent, checked before use. The layout is in docs/formats.md."""

import contextlib
import json
import logging
import re
import shutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from mlip.core.errors import TrainingError, UserError
from mlip.models.file.model_file import MODEL_NAME, ModelFile
from mlip.parallel.shards import Slice
from mlip.parallel.storage import checksum, save_slices
from mlip.parallel.world import World
from mlip.system.atomic import mend_for_writing, write_atomically
from mlip.training.records import Record

if TYPE_CHECKING:
    from mlip.workflows.train.run_folder import RunFolder

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
BEST_NAME = "best.safetensors"
_DAMAGE = (OSError, ValueError, KeyError, TypeError, AttributeError)


@dataclass
class Progress:
    """The state of a run that is not tensors. The step fixes the data position, and nothing draws random numbers."""

    step: int = 0
    seconds: float = 0.0
    loss_sum: float = 0.0  # of the training steps since the last validation
    validated_step: int = 0
    best_step: int = 0  # of the model that is kept, whose loss is within trainer.best_margin of the lowest
    best_loss: float | None = None  # the lowest
    validations_since_best: int = 0  # since the lowest

    @property
    def has_best(self) -> bool:
        """At step 0 it is the model that a fine-tune began with."""
        return self.best_loss is not None


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    progress: Progress
    record: Record


def save_checkpoint(
    checkpoint: Checkpoint, slices: Mapping[str, Slice], model: ModelFile, run: "RunFolder", keep: int, world: World
) -> None:
    parent = run.checkpoints
    partial = parent / ".partial"

    def begin() -> None:
        run.confirm()
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()

    def finish() -> None:
        model.save(partial / MODEL_NAME)
        if checkpoint.progress.has_best:
            write_atomically(partial / BEST_NAME, run.model.read_bytes())
        state = {"progress": asdict(checkpoint.progress), "record": asdict(checkpoint.record)}
        write_atomically(partial / "state.json", json.dumps(state, indent=1))
        others = {path.name: checksum(path) for path in partial.iterdir() if path.name not in checksums}
        manifest = {"format_version": FORMAT_VERSION, "checksums": checksums | others}
        write_atomically(partial / "manifest.json", json.dumps(manifest, indent=1))
        run.confirm()
        _discard(checkpoint.folder)
        partial.rename(checkpoint.folder)
        run.unsaved.unlink(missing_ok=True)
        for old in checkpoint_folders(parent)[keep:]:
            _discard(old)

    try:
        world.on_main(begin)
        checksums = save_slices(partial, slices, world)
        world.on_main(finish)
    except OSError as error:
        if world.is_main:
            run.confirm()
            shutil.rmtree(partial, ignore_errors=True)
        raise TrainingError(
            f"cannot write {checkpoint.folder} ({error}). Earlier checkpoints and the model are whole: "
            f"{mend_for_writing(error)} and repeat the command"
        ) from error


def newest_checkpoint(parent: Path, set_aside_damaged: bool = True) -> Checkpoint | None:
    """The newest that is whole. Damaged ones are renamed, not deleted."""
    damaged: dict[Path, str] = {}
    for folder in checkpoint_folders(parent):
        try:
            checkpoint = _read(folder)
        except UserError:
            raise
        except _DAMAGE as error:
            damaged[folder] = str(error)
            continue
        for bad, cause in damaged.items() if set_aside_damaged else ():
            log.warning("%s is damaged (%s); falling back to %s", bad, cause, folder.name)
            shutil.rmtree(bad.with_name(f"damaged-{bad.name}"), ignore_errors=True)
            bad.rename(bad.with_name(f"damaged-{bad.name}"))
        return checkpoint
    if damaged:
        causes = "; ".join(f"{folder.name}: {cause}" for folder, cause in damaged.items())
        raise UserError(f"every checkpoint in {parent} is damaged ({causes}); restore one, or choose a new run_dir")
    return None


def glance_at_newest(parent: Path) -> Checkpoint | None:
    """For every rank to call at its start, so only the record and the model are checked."""
    for folder in checkpoint_folders(parent):
        with contextlib.suppress(*_DAMAGE):  # which `newest_checkpoint` reports
            return _read(folder, only=("state.json", MODEL_NAME))
    return None


def _read(folder: Path, only: tuple[str, ...] = ("",)) -> Checkpoint:
    """Checks the files whose names begin with one of `only`."""
    manifest = json.loads((folder / "manifest.json").read_text())
    if manifest["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{folder} has format version {manifest['format_version']}, and this mlip reads up to {FORMAT_VERSION}; "
            "install a newer mlip"
        )
    for name, expected in manifest["checksums"].items():
        path = folder / Path(name).name
        if name.startswith(only) and (not path.is_file() or checksum(path) != expected):
            raise ValueError(f"{name} is missing or does not match its checksum")
    state = json.loads((folder / "state.json").read_text())
    is_old = manifest["format_version"] == 1
    record = Record.of_format_1(state["identity"], folder) if is_old else Record(**state["record"])
    return Checkpoint(folder, Progress(**state["progress"]), record)


def checkpoint_folders(parent: Path) -> list[Path]:
    """The newest first."""
    folders = [path for path in parent.glob("step-*") if re.fullmatch(r"step-[0-9]+", path.name)]
    return sorted(folders, key=lambda path: int(path.name[5:]), reverse=True)


def _discard(folder: Path) -> None:
    """Renamed first, so that a kill never leaves half a checkpoint under a checkpoint's name."""
    trash = folder.with_name(".discarded")
    shutil.rmtree(trash, ignore_errors=True)
    if folder.exists():
        shutil.rmtree(folder.rename(trash))
