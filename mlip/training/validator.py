"""Score a model on the validation frames, whose loss chooses the best model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mlip.data.frame_source import WeightedSource
from mlip.models.file.model_file import ModelFile
from mlip.scoring.scores import part_name
from mlip.training.trainer import Trainer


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
