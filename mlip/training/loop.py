"""The training loop: when to validate, save and stop."""

import contextlib
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mlip.core.errors import StoppedTogether
from mlip.data.cache.frames import Frames
from mlip.models.file.model_file import ModelFile
from mlip.optim.schedule import Schedule
from mlip.scoring.scores import part_name
from mlip.system.signals import StopRequest, stop_request
from mlip.training.checkpoints import Checkpoint, Progress, save_checkpoint
from mlip.training.records import Record
from mlip.training.trainer import NonFiniteLoss, Trainer
from mlip.workflows.train.monitor import Monitor
from mlip.workflows.train.run_folder import RunFolder

log = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 300  # between checkpoints, unless trainer.checkpoint_every is set
VALIDATION_GRACE = 5  # seconds; a longer validation gives way to a request to stop, and the resumed run repeats it


def is_over(progress: Progress, schedule: Schedule, patience: int | None) -> bool:
    out_of_patience = patience is not None and progress.validations_since_best >= patience
    return out_of_patience or schedule.spent(progress.step, progress.seconds) >= 1


@dataclass
class Loop:
    trainer: Trainer
    schedule: Schedule
    progress: Progress
    valid: Frames
    folder: RunFolder
    record: Record
    provenance: dict[str, Any]
    replayed: Frames | None = None  # validation frames of `replay`
    monitor: Monitor | None = None

    def run(self) -> None:
        config, progress = self.trainer.config.trainer, self.progress
        if self.trainer.config.init_from and not progress.step:
            self._validate_start()
        if self.trainer.world.is_main:
            self.folder.confirm()
            heads = self.valid.head_names()
            parts = [*(heads if len(heads) > 1 else ()), *(["replay"] if self.replayed else ())]
            now = progress.step, progress.seconds, self._spent()
            self.monitor = Monitor(self.folder.path, *now, config.tensorboard, parts)
        first_step, first_seconds = progress.step, progress.seconds
        try:
            # Only once all ranks are here may one of them wait for the others before it stops.
            self.trainer.world.gather(None)
            with stop_request().postponed():
                self._steps(stop_request())
        except NonFiniteLoss as error:
            if not progress.has_best:  # the step was not taken, so the average is still good
                self._keep(self._model())
            raise NonFiniteLoss(f"{error}. The last good model is {self.folder.model}") from None
        finally:
            if self.monitor:
                with contextlib.suppress(OSError):
                    self.monitor.close()
        if steps := progress.step - first_step:
            seconds = progress.seconds - first_seconds
            waiting = 100 * self.trainer.passes.data_seconds / seconds
            log.info("Took %d steps in %.1f s; waiting for data %.1f%%", steps, seconds, waiting)

    def _validate_start(self) -> None:
        """The model that a fine-tune begins with is the best until a later one beats it."""
        model = self._model()
        if (metrics := self._validate(model)) and math.isfinite(metrics["loss"]):
            self.progress.best_loss = metrics["loss"]
            self._keep(model)

    def _validate(self, model: ModelFile, give_up: Callable[[], bool] = lambda: False) -> dict[str, float] | None:
        """Replayed frames make half of the loss, however many they are, as they make half of an epoch."""
        metrics = self.trainer.validate(model, self.valid, give_up)
        if metrics is None or self.replayed is None:
            return metrics
        if (old := self.trainer.validate(model, self.replayed, give_up)) is None:
            return None
        metrics["loss"] = (metrics["loss"] + old.pop("loss")) / 2
        return metrics | {part_name(name, "replay"): value for name, value in old.items() if "/" not in name}

    def _steps(self, stop: StopRequest) -> None:
        """Every decision here is made from numbers that all ranks share, so they stay in step."""
        config, progress = self.trainer.config.trainer, self.progress
        origin, saved_seconds = time.monotonic() - progress.seconds, progress.seconds
        if not self._validate_if_due(self.schedule.factor(max(progress.step - 1, 0), progress.seconds), stop):
            raise self._stopped()  # in the validation that the last stop left undone
        while not is_over(progress, self.schedule, config.patience):
            factor = self.schedule.factor(progress.step, progress.seconds)
            result = self.trainer.step(progress.step, factor, lambda: (time.monotonic() - origin, stop.is_set()))
            progress.step, progress.seconds = progress.step + 1, result.seconds
            progress.loss_sum += result.loss
            if self.monitor:
                self.monitor.after_step(progress.step, progress.seconds, self._spent(), result.loss)

            is_cut_short = not self._validate_if_due(factor, stop)
            if config.checkpoint_every:
                due = progress.step % config.checkpoint_every == 0
            else:
                due = progress.seconds - saved_seconds >= CHECKPOINT_SECONDS
            over = is_over(progress, self.schedule, config.patience)
            must_stop = result.stop_requested or is_cut_short
            if due or over or must_stop:
                self._save()
                saved_seconds = progress.seconds
            if must_stop:
                raise self._stopped()
        if self._spent() < 1:
            log.info("Stopping early: no improvement in %d validations", progress.validations_since_best)
        if not progress.has_best:  # no validation gave a finite loss
            self._keep(self._model())

    def _stopped(self) -> StoppedTogether:
        return StoppedTogether(f"stopped at step {self.progress.step} with a checkpoint saved")

    def _validate_if_due(self, factor: float, stop: StopRequest) -> bool:
        """False if a request to stop cut it short."""
        progress, deadline = self.progress, time.monotonic() + VALIDATION_GRACE
        every = self.trainer.config.trainer.validate_every or self.trainer.plan.steps_per_epoch
        if progress.step == progress.validated_step or (progress.step % every and self._spent() < 1):
            return True
        model = self._model()
        metrics = self._validate(model, lambda: time.monotonic() > deadline and stop.is_set())
        if metrics is not None:
            self._record(model, metrics, factor)
        return metrics is not None

    def _record(self, model: ModelFile, metrics: dict[str, float], factor: float) -> None:
        progress = self.progress
        row = {
            "step": progress.step,
            "epoch": progress.step / self.trainer.plan.steps_per_epoch,
            "seconds": progress.seconds,
            "lr": factor * self.trainer.config.optimizer.lr,
            "train_loss": progress.loss_sum / (progress.step - progress.validated_step),
        } | {f"valid_{name}": value for name, value in metrics.items()}
        progress.loss_sum, progress.validated_step = 0.0, progress.step
        progress.validations_since_best += 1
        lowest = math.inf if progress.best_loss is None else progress.best_loss
        if metrics["loss"] < lowest:
            progress.best_loss, progress.validations_since_best = metrics["loss"], 0
        # Once the loss is flat, its lowest point is chance, while energies still gain from the falling rate.
        margin = self.trainer.config.trainer.best_margin if progress.best_step else 0
        if is_best := metrics["loss"] < max(lowest, lowest * (1 + margin)):
            progress.best_step = progress.step
            self._keep(model)
        if self.monitor:
            self.folder.confirm()
            self.monitor.after_validation(row, is_best)

    def _save(self) -> None:
        trainer = self.trainer
        checkpoint = Checkpoint(self.folder.checkpoints / f"step-{self.progress.step}", self.progress, self.record)
        keep = trainer.config.trainer.keep_checkpoints
        save_checkpoint(checkpoint, trainer.state(), self._model(), self.folder, keep, trainer.world)

    def _keep(self, model: ModelFile) -> None:
        self.trainer.world.on_main(lambda: self.folder.keep(model))

    def _model(self) -> ModelFile:
        return self.trainer.model(self.provenance | {"step": self.progress.step})

    def _spent(self) -> float:
        return self.schedule.spent(self.progress.step, self.progress.seconds)
