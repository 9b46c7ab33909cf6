"""Write a run's checkpoints and its best model. A checkpoint is complete or absent, whenever the job is killed."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from mlip.core.errors import TrainingError
from mlip.models.file.model_file import MODEL_NAME, ModelFile
from mlip.parallel.storage import save_slices
from mlip.parallel.world import World
from mlip.system.atomic import checksum, hint_for_writing
from mlip.training.progress import Progress
from mlip.training.trainer import Trainer
from mlip.workflows.train.record import Record
from mlip.workflows.train.run_folder import BEST_NAME, MANIFEST_NAME, STATE_NAME, RunFolder
from mlip.workflows.upgrades import CHECKPOINT_VERSION


@dataclass(frozen=True)
class FolderCheckpointer:
    """Every rank writes its own shard, and rank 0, which owns the folder, does the rest."""

    folder: RunFolder
    record: Record
    provenance: dict[str, Any]  # for each model file, which adds its step
    world: World

    def keep_best(self, model: ModelFile, step: int) -> None:
        self.world.on_main(lambda: self.folder.write_model(self._stamped(model, step)))

    def save(self, trainer: Trainer, progress: Progress) -> None:
        draft, path = self.folder.checkpoints / ".partial", self.folder.checkpoints / f"step-{progress.step}"
        model = self._stamped(trainer.model({}), progress.step)
        try:
            self.world.on_main(lambda: self._begin(draft))
            of_shards = save_slices(draft, trainer.state(), self.world)
            self.world.on_main(lambda: self._complete(draft, model, progress, of_shards))
            self.world.on_main(lambda: self._publish(draft, path, trainer.config.trainer.keep_checkpoints))
        except OSError as error:
            if self.world.is_main:
                self.folder.remove(draft)
            raise TrainingError(
                f"cannot write {path} ({error}). Earlier checkpoints and the model are whole: "
                f"{hint_for_writing(error)} and repeat the command"
            ) from error

    def _stamped(self, model: ModelFile, step: int) -> ModelFile:
        return replace(model, provenance=self.provenance | {"step": step})

    def _begin(self, draft: Path) -> None:
        self.folder.remove(draft)
        self.folder.make_folder(draft)

    def _complete(self, draft: Path, model: ModelFile, progress: Progress, of_shards: dict[str, int]) -> None:
        folder = self.folder
        folder.write_model(model, draft / MODEL_NAME)
        if progress.has_best:
            folder.write(draft / BEST_NAME, folder.read(folder.model))
        state = {"progress": asdict(progress), "record": asdict(self.record)}
        folder.write(draft / STATE_NAME, json.dumps(state, indent=1))
        of_others = {path.name: checksum(path) for path in draft.iterdir() if path.name not in of_shards}
        manifest = {"format_version": CHECKPOINT_VERSION, "checksums": of_shards | of_others}
        folder.write(draft / MANIFEST_NAME, json.dumps(manifest, indent=1))

    def _publish(self, draft: Path, path: Path, kept: int) -> None:
        self._discard(path)
        self.folder.publish(draft, path)
        self.folder.remove(self.folder.unsaved)
        for old in self.folder.checkpoint_folders()[kept:]:
            self._discard(old)

    def _discard(self, path: Path) -> None:
        """Rename a checkpoint before removing it, so that a kill never leaves half of one under its name."""
        self.folder.remove(trash := path.with_name(".discarded"))
        if path.exists():
            self.folder.publish(path, trash)
            self.folder.remove(trash)
