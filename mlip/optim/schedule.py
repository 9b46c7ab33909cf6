"""Set the learning rate by how much of the training budget is spent."""

import math
from dataclasses import dataclass

from mlip.config.schema import TrainerConfig


@dataclass(frozen=True)
class Schedule:
    steps: float  # infinite where only time is limited
    seconds: float
    warmup: float

    @classmethod
    def from_config(cls, config: TrainerConfig, steps_per_epoch: int) -> "Schedule":
        steps = min((config.max_epochs or math.inf) * steps_per_epoch, config.max_steps or math.inf)
        return cls(steps, config.max_seconds or math.inf, config.warmup)

    def spent(self, steps: float, seconds: float) -> float:
        """Return the fraction of the budget that is used: 1 or more when the run is over."""
        return max(steps / self.steps, seconds / self.seconds)

    def factor(self, steps: int, seconds: float) -> float:
        """Return the share of the peak rate for the step after `steps`: a linear rise, then a linear fall to zero."""
        spent = self.spent(steps + 0.5, seconds)  # mid-step, so that neither the first nor the last is wasted
        if spent < self.warmup:
            return spent / self.warmup
        return max(0.0, (1 - spent) / (1 - self.warmup))
