"""The training loop decides when to step, validate, save and stop."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from mlip.core.errors import StoppedTogether
from mlip.data.frame_source import WeightedSource
from mlip.models.file.model_file import ModelFile
from mlip.optim.schedule import Schedule
from mlip.scoring.scores import part_name
from mlip.system.signals import stop_request
from mlip.training.progress import Progress
from mlip.training.trainer import NonFiniteLoss, Trainer

CHECKPOINT_SECONDS = 300  # between checkpoints, unless trainer.checkpoint_every is set
VALIDATION_GRACE = 5  # seconds; a longer validation gives way to a request to stop, and the resumed run repeats it


@dataclass(frozen=True)
class Validator:
    """The loss is the weighted mean over the sources. The first gives the plain errors, and the others named ones."""

    sources: Sequence[WeightedSource]

    @property
    def parts(self) -> list[str]:
        """Return the names of the heads and further sources that have errors of their own."""
        heads = self.sources[0].frames.head_names()
        return [*(heads if len(heads) > 1 else ()), *(source.name for source in self.sources[1:])]

    def validate(
        self, trainer: Trainer, model: ModelFile, give_up: Callable[[], bool] = lambda: False
    ) -> dict[str, float] | None:
        """Return the loss and the errors by name, or None if any rank gave up."""
        metrics, total = dict[str, float](), 0.0
        for source in self.sources:
            if (own := trainer.validate(model, source.frames, give_up)) is None:
                return None
            total += source.weight * own.pop("loss")
            if source is not self.sources[0]:
                own = {part_name(name, source.name): value for name, value in own.items() if "/" not in name}
            metrics |= own
        return {"loss": total / sum(source.weight for source in self.sources)} | metrics


class Checkpointer(Protocol):
    """A checkpointer stores what training leaves behind. All ranks call its methods together."""

    def save(self, trainer: Trainer, progress: Progress) -> None:
        """Store all that training needs in order to carry on from here."""

    def keep_best(self, model: ModelFile, step: int) -> None:
        """Store the best model so far."""


class Observer:
    """An observer is told how training goes. This one does nothing, and a subclass may run on one rank alone."""

    def after_step(self, progress: Progress, loss: float) -> None:
        pass

    def after_validation(self, row: Mapping[str, float], is_best: bool) -> None:
        pass


def fit(
    trainer: Trainer,
    schedule: Schedule,
    validator: Validator,
    checkpointer: Checkpointer,
    progress: Progress | None = None,
    observer: Observer | None = None,
) -> Progress:
    """Train from `progress` until the budget or the patience is spent. On a signal, save and raise StoppedTogether.

    Every decision is made from numbers that all ranks share, so they stay in step.
    """
    config, steps_per_epoch, stop = trainer.config.trainer, trainer.plan.steps_per_epoch, stop_request()
    progress, observer = progress or Progress(), observer or Observer()

    def validate_if_due(factor: float) -> bool:
        """Validate, and keep the model if it is the best. Return False if a request to stop cut that short."""
        steps, every = progress.step - progress.validated_step, config.validate_every or steps_per_epoch
        if not steps or (progress.step % every and progress.spent(schedule) < 1):
            return True
        deadline, model = time.monotonic() + VALIDATION_GRACE, trainer.model({})
        metrics = validator.validate(trainer, model, lambda: time.monotonic() > deadline and stop.is_set())
        if metrics is None:
            return False
        row = {"step": progress.step, "epoch": progress.step / steps_per_epoch, "seconds": progress.seconds}
        row |= {"lr": factor * trainer.config.optimizer.lr, "train_loss": progress.loss_sum / steps}
        if is_best := progress.add_validation(metrics["loss"], config.best_margin):
            checkpointer.keep_best(model, progress.step)
        observer.after_validation(row | {f"valid_{name}": value for name, value in metrics.items()}, is_best)
        return True

    trainer.world.gather(None)  # only once all ranks are here may one of them wait for the others before it stops
    with stop.postponed(), _leaving_a_model(trainer, checkpointer, progress):
        origin, saved_at = time.monotonic() - progress.seconds, progress.seconds
        # The last stop may have left a validation undone.
        must_stop = not validate_if_due(schedule.factor(max(progress.step - 1, 0), progress.seconds))
        while not must_stop and not progress.is_over(schedule, config.patience):
            factor = schedule.factor(progress.step, progress.seconds)
            result = trainer.step(progress.step, factor, lambda: (time.monotonic() - origin, stop.is_set()))
            progress.add_step(result.loss, result.seconds)
            observer.after_step(progress, result.loss)

            must_stop = not validate_if_due(factor) or result.stop_requested
            every = config.checkpoint_every
            is_due = progress.step % every == 0 if every else progress.seconds - saved_at >= CHECKPOINT_SECONDS
            if is_due or must_stop or progress.is_over(schedule, config.patience):
                checkpointer.save(trainer, progress)
                saved_at = progress.seconds
        if must_stop:
            raise StoppedTogether(f"stopped at step {progress.step} with a checkpoint saved")
    return progress


def baseline(trainer: Trainer, validator: Validator, checkpointer: Checkpointer) -> Progress:
    """Return the progress at step 0 of a fine-tune, whose starting model is the best until a later one beats it."""
    metrics = validator.validate(trainer, model := trainer.model({}))
    if not metrics or not math.isfinite(metrics["loss"]):
        return Progress()
    checkpointer.keep_best(model, 0)
    return Progress(best_loss=metrics["loss"])


@contextlib.contextmanager
def _leaving_a_model(trainer: Trainer, checkpointer: Checkpointer, progress: Progress) -> Iterator[None]:
    """Keep the last model if training ends, or diverges, before any validation has given a finite loss."""
    divergence = None
    try:
        yield
    except NonFiniteLoss as error:  # the step was not taken, so the average is still good
        divergence = error
    if not progress.has_best:
        checkpointer.keep_best(trainer.model({}), progress.step)
    if divergence:
        raise divergence
