"""Keep errors as sums and counts, which add up over frames and ranks."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlip.core.outputs import ENERGY_UNCERTAINTY, FORCES_UNCERTAINTY
from mlip.core.quantities import ENERGY, FORCES, LABELS, Quantity
from mlip.graph.batch import Batch
from mlip.models.potential import Prediction

# An extensive label has two: of the whole frame, and per atom.
METRICS = list(dict.fromkeys(name for label in LABELS for name in (label.name, label.metric)))
UNCERTAIN = FORCES, ENERGY  # the labels that have an uncertainty
FEWEST_RANKED = 5  # frames


def error_sums(label: Quantity, prediction: Prediction, batch: Batch, metric: str | None = None) -> Tensor:
    """Return count, sum of |e| and sum of e², [atoms or frames, 3]; zeros with no label, weight or prediction."""
    if label.name not in prediction:
        return batch.weight.new_zeros(len(batch.numbers if label.per_atom else batch.sizes), 3)
    errors = prediction[label.name] - batch.values[label.name]
    errors = errors.reshape(len(errors), label.size) if metric == label.name else batch.rows(label, errors)
    sums = torch.stack([torch.ones_like(errors), errors.abs(), errors.square()], -1).sum(1)
    return torch.where(batch.scored(label)[:, None], sums, 0)


def frame_sums(prediction: Prediction, batch: Batch) -> Tensor:
    """Return the `error_sums` of each frame, [frames, metrics, 3]."""
    sums = {}
    for label in LABELS:
        for metric in {label.name, label.metric}:
            of_rows = error_sums(label, prediction, batch, metric)
            sums[metric] = batch.sum_by_frame(of_rows) if label.per_atom else of_rows
    return torch.stack([sums[metric] for metric in METRICS], 1)


def metrics_of(sums: Any) -> dict[str, float]:
    """Return the MAE and RMSE of each metric that has labels, from its `sums` [metrics, 3]."""
    metrics: dict[str, float] = {}
    for name, (count, absolute, squared) in zip(METRICS, sums.tolist(), strict=True):
        if count:
            metrics |= {f"{name}_mae": absolute / count, f"{name}_rmse": math.sqrt(squared / count)}
    return metrics


def rmse_of(sums: np.ndarray, label: Quantity) -> np.ndarray:
    """Return a label's RMSE in each row of `sums` [rows, metrics, 3], which is zero where it counts nothing."""
    count, _, squared = sums[:, METRICS.index(label.metric)].T
    return np.sqrt(squared / np.maximum(count, 1))


def expected_errors(prediction: Prediction, batch: Batch) -> np.ndarray:
    """Return the error that the model expected and the true one, [frames, UNCERTAIN, 2]; NaN for what is not there.

    For forces these are the mean length over a frame's atoms, and for the energy the size by atom.
    """
    if FORCES_UNCERTAINTY not in prediction:
        return np.full((len(batch.sizes), len(UNCERTAIN), 2), np.nan)
    is_scored = batch.scored(FORCES)
    counts = batch.sum_by_frame(is_scored.double())
    # Of the same atoms as the true error; in a frame that has none, of all.
    shares = torch.where(counts[batch.frame_of_atom] > 0, is_scored, True).double()
    lengths = (prediction["forces"] - batch.values["forces"]).norm(dim=1).where(is_scored, 0)
    expected = batch.sum_by_frame(shares * prediction[FORCES_UNCERTAINTY]) / batch.sum_by_frame(shares)
    of_forces = torch.stack([expected, batch.sum_by_frame(lengths) / counts], 1)
    errors = (prediction["energy"] - batch.values["energy"]).abs().where(batch.scored(ENERGY), torch.nan)
    of_energy = torch.stack([prediction[ENERGY_UNCERTAINTY], errors], 1) / batch.sizes[:, None]
    return torch.stack([of_forces, of_energy], 1).numpy()


def uncertainty_metrics(expected: np.ndarray) -> dict[str, float]:
    """Return the means of `expected_errors` and how well they match, leaving out a figure that does not exist."""
    metrics: dict[str, float] = {}
    for label, pairs in zip(UNCERTAIN, expected.swapaxes(0, 1), strict=True):
        name, compared = f"{label.metric}_uncertainty", pairs[np.isfinite(pairs).all(1)]
        if (is_known := np.isfinite(pairs[:, 0])).any():
            metrics[name] = float(pairs[is_known, 0].mean())
        if compared[:, 1].any():
            metrics[f"{name}_ratio"] = float(compared[:, 0].sum() / compared[:, 1].sum())
        if len(compared) >= FEWEST_RANKED and np.ptp(compared, axis=0).all():
            metrics[f"{name}_spearman"] = float(np.corrcoef([_ranks(column) for column in compared.T])[0, 1])
    return metrics


def _ranks(values: np.ndarray) -> np.ndarray:
    """Rank the values, with ties sharing their mean rank. scipy.stats does this too, but takes a second to import."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2)[places]
