"""Count how far training has come, and decide which model is the best."""

import math
from dataclasses import dataclass

from mlip.optim.schedule import Schedule


@dataclass
class Progress:
    """This is the state of training beside its tensors. The step fixes the position in the data.

    Checkpoints store these fields under their names.
    """

    step: int = 0
    seconds: float = 0.0
    loss_sum: float = 0.0  # of the training steps since the last validation
    validated_step: int = 0
    best_step: int = 0  # of the model that is kept, whose loss is within trainer.best_margin of the lowest
    best_loss: float | None = None  # the lowest
    validations_since_best: int = 0  # since the lowest

    @property
    def has_best(self) -> bool:
        """Return whether a model has been kept. At step 0 it is the one that a fine-tune began with."""
        return self.best_loss is not None

    def spent(self, schedule: Schedule) -> float:
        return schedule.spent(self.step, self.seconds)

    def is_over(self, schedule: Schedule, patience: int | None) -> bool:
        """Return whether the budget is spent, or `patience` validations in a row have not lowered the loss."""
        return self.spent(schedule) >= 1 or (patience is not None and self.validations_since_best >= patience)

    def add_step(self, loss: float, seconds: float) -> None:
        self.step, self.seconds, self.loss_sum = self.step + 1, seconds, self.loss_sum + loss

    def add_validation(self, loss: float, margin: float) -> bool:
        """Return whether this step's model is the best, as it is if its loss is within `margin` of the lowest."""
        lowest = math.inf if self.best_loss is None else self.best_loss
        self.loss_sum, self.validated_step = 0.0, self.step
        self.validations_since_best += 1
        if loss < lowest:
            self.best_loss, self.validations_since_best = loss, 0
        # Once the loss is flat, its lowest point is chance, while energies still gain from the falling rate.
        if is_best := loss < max(lowest, lowest * (1 + (margin if self.best_step else 0))):
            self.best_step = self.step
        return is_best
