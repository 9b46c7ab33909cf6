"""Compile the loss, for the padded batches of a compiled potential."""

import dataclasses

import torch
from torch import Tensor

from mlip.core.quantities import LABELS
from mlip.graph.batch import Batch
from mlip.models.compile.compiled import SIZES, CompiledPotential
from mlip.models.compile.tracing import Compiled, Named, results_of, trace
from mlip.models.potential import Prediction
from mlip.training.loss import BatchLoss, MicrobatchLoss


class CompiledLoss:
    """Stands in for `BatchLoss.by_frame`."""

    def __init__(self, loss: BatchLoss, potential: CompiledPotential, has_masks: bool) -> None:
        batch = potential.example
        batch = dataclasses.replace(
            batch, label_weights=batch.weight[:, None] + torch.arange(len(LABELS), device=batch.weight.device)
        )
        if has_masks:
            batch = dataclasses.replace(batch, masked=batch.numbers > batch.numbers.roll(1))
        self.example = batch  # the potential's, with what only the loss needs
        prediction = {name: values.clone().requires_grad_() for name, values in potential.example_prediction.items()}
        weights = torch.linspace(1, 2, len(loss.labels), dtype=torch.float64, device=batch.numbers.device)

        def by_frame(tensors: Named) -> Named:
            predicted = {name: tensors[f"predicted {name}"] for name in prediction}
            return {"losses": loss.by_frame(predicted, batch.with_tensors(tensors), tensors["loss weights"])}

        def results(function: MicrobatchLoss) -> list[Tensor]:
            losses = function(prediction, batch, weights)
            return [losses, *torch.autograd.grad(losses.sum(), list(prediction.values()), materialize_grads=True)]

        traced = trace(by_frame, _named(prediction, batch), SIZES, {"loss weights": weights})
        self._graph = Compiled(traced, list(results_of(traced).values()), potential.backend)
        potential.check(results(self), results(loss.by_frame))

    def __call__(self, prediction: Prediction, batch: Batch, weights: Tensor) -> Tensor:
        tensors = _named(prediction, batch) | {"loss weights": weights}
        return self._graph(*(tensors[node.meta["name"]] for node in self._graph.inputs))[0]


def _named(prediction: Prediction, batch: Batch) -> Named:
    return batch.tensors() | {f"predicted {name}": values for name, values in prediction.items()}
