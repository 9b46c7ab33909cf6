"""Errors as sums and counts, which add up over frames and ranks."""

import math
from typing import Any

import torch
from torch import Tensor

from mlip.data.batch import Batch
from mlip.models.potential import Prediction
from mlip.quantities import LABELS, Quantity

# An extensive label has two: of the whole frame, and per atom.
METRICS = list(dict.fromkeys(name for label in LABELS for name in (label.name, label.metric)))


def error_sums(label: Quantity, prediction: Prediction, batch: Batch, metric: str | None = None) -> Tensor:
    """[atoms or frames, 3]: count, sum of |e| and sum of e²; zeros where there is no label, weight or prediction."""
    if label.name not in prediction:
        return batch.weight.new_zeros(len(batch.numbers if label.per_atom else batch.sizes), 3)
    errors = prediction[label.name] - batch.values[label.name]
    errors = errors.reshape(len(errors), label.size) if metric == label.name else batch.rows(label, errors)
    sums = torch.stack([torch.ones_like(errors), errors.abs(), errors.square()], -1).sum(1)
    return torch.where(batch.scored(label)[:, None], sums, 0)


def frame_sums(prediction: Prediction, batch: Batch) -> Tensor:
    """[frames, metrics, 3]: the `error_sums` of each frame."""
    sums = {}
    for label in LABELS:
        for metric in {label.name, label.metric}:
            of_rows = error_sums(label, prediction, batch, metric)
            sums[metric] = batch.sum_by_frame(of_rows) if label.per_atom else of_rows
    return torch.stack([sums[metric] for metric in METRICS], 1)


def metrics_of(sums: Any) -> dict[str, float]:
    """From sums [metrics, 3], the MAE and RMSE of each that has labels."""
    metrics: dict[str, float] = {}
    for name, (count, absolute, squared) in zip(METRICS, sums.tolist(), strict=True):
        if count:
            metrics |= {f"{name}_mae": absolute / count, f"{name}_rmse": math.sqrt(squared / count)}
    return metrics
