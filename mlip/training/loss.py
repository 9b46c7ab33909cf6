"""The loss: sums over the frames at hand, divided by counts over the whole global batch."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from mlip.config.schema import LossConfig
from mlip.data.batch import Batch
from mlip.data.cache.frames import Frames
from mlip.models.potential import Prediction
from mlip.quantities import LABELS, QUANTITIES
from mlip.registry import LOSSES


class Loss:
    """What an error costs. A plugin changes `penalty`; masks, weights and counts stay exact on any layout."""

    Arguments: ClassVar[type] = LossConfig  # the `loss.*` keys

    def __init__(self, arguments: Any) -> None:
        self.arguments = arguments

    def penalty(self, label: str, errors: Tensor, reference: Tensor) -> Tensor:
        """[rows], from `errors` and `reference` [rows, components]. A row is an atom or a frame; energy is per atom.

        Here an error counts by its length and not its square, so that outliers do not dominate.
        """
        softening = QUANTITIES[label].softening  # rounds off the kink at zero
        return (errors.square().sum(1) + softening**2).sqrt() - softening


class BatchLoss:
    """The loss of the global batch `frames`, which is the sum of `by_frame` over all pieces on all ranks."""

    def __init__(self, config: LossConfig, frames: Frames) -> None:
        self.loss: Loss = LOSSES[config.name](config)
        self.weights = {}
        for label in LABELS:
            count = int(frames.labelled(label.name).sum())
            # A term without labels stays, so that every parameter gets a gradient. The stress has none of its own.
            if count or not label.needs_volume:
                self.weights[label] = config.weight(label.name) / max(1, count)

    def by_frame(self, prediction: Prediction, batch: Batch) -> Tensor:
        """[frames]. Which terms there are depends on the global batch alone, so all ranks run the same graph."""
        loss = torch.zeros_like(batch.weight)
        for label, weight in self.weights.items():
            if label.name in prediction:
                reference, labelled = batch.values[label.name], batch.labelled(label)
                # Masked before and after, so that a penalty that is NaN for a missing label reaches no gradient.
                errors = batch.rows(label, prediction[label.name] - reference).where(labelled[:, None], 0)
                penalties = self.loss.penalty(label.name, errors, batch.rows(label, reference)).where(labelled, 0)
                loss = loss + weight * (batch.sum_by_frame(penalties) if label.per_atom else penalties)
        return loss * batch.weight
