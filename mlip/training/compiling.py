"""Decide whether a run is compiled, and compile its model and its loss."""

import dataclasses
import logging

import torch
from torch import Tensor, nn

from mlip.config.schema import Config
from mlip.core.errors import first_line
from mlip.core.quantities import LABELS
from mlip.graph.batch import Batch
from mlip.models.compile.compiled import SIZES, CompiledPotential, try_compiling
from mlip.models.potential import Potential, Prediction
from mlip.models.spec import Tensors
from mlip.optim.schedule import Schedule
from mlip.parallel.world import World
from mlip.system.torch_state import tf32
from mlip.training.loss import BatchLoss, MicrobatchLoss

log = logging.getLogger(__name__)

# Budgets from which `auto` compiles. It goes by the whole budget and no clock, so a resumed run decides the same.
WORTH_STEPS, WORTH_SECONDS = 50_000, 1200


def compile_if_wanted(
    potential: Potential, config: Config, schedule: Schedule, world: World
) -> CompiledPotential | None:
    """Return the compiled potential for a `Trainer`, on all ranks or on none."""
    wanted = config.trainer.compile
    if wanted == "false" or (wanted == "auto" and (schedule.steps < WORTH_STEPS or schedule.seconds < WORTH_SECONDS)):
        return None
    units: list[nn.Module] = []
    if config.parallel.is_fsdp:
        if config.parallel.wrap == "size" or config.finetune != "full" or config.precision == "bf16":
            log.warning("not compiling: under FSDP that needs parallel.wrap=block or root, finetune=full and no bf16")
            return None
        from mlip.parallel.fsdp import sharding_units  # slow to import

        units = sharding_units(potential, config.parallel)
    log.info("Compiling, which takes minutes the first time; trainer.compile=false skips it")
    with tf32(config.trainer.tf32, world.device):
        in_rows = world.device.type == "cuda" and potential.backbone.takes_rows
        compiled = try_compiling(potential, units=units, in_rows=in_rows)
    # A compiled rank cuts its micro-batches, and calls FSDP's units, in another way than an uncompiled one.
    succeeded = world.gather(compiled is not None)
    if compiled and not all(succeeded):
        log.warning("not compiling, because it failed on rank %d", succeeded.index(False))
    return compiled if all(succeeded) else None


def loss_for(compiled: CompiledPotential | None, loss: BatchLoss, has_masks: bool) -> MicrobatchLoss:
    """Return `loss.by_frame`, compiled if the potential is. A plugin's loss may not compile."""
    if compiled:
        try:
            return CompiledLoss(loss, compiled, has_masks)
        except Exception as error:
            log.warning("not compiling the loss, because it failed: %s", first_line(error))
    return loss.by_frame


class CompiledLoss:
    """Stands in for `BatchLoss.by_frame` on the padded batches of a compiled potential."""

    def __init__(self, loss: BatchLoss, potential: CompiledPotential, has_masks: bool) -> None:
        from mlip.models.compile.tracing import Compiled, results_of, trace  # slow to import

        batch, device = potential.example, potential.example.numbers.device
        label_weights = batch.weight[:, None] + torch.arange(len(LABELS), device=device)
        masked = batch.numbers > batch.numbers.roll(1) if has_masks else None
        self.example = batch = dataclasses.replace(batch, label_weights=label_weights, masked=masked)
        prediction = {name: values.clone().requires_grad_() for name, values in potential.example_prediction.items()}
        weights = torch.linspace(1, 2, len(loss.labels), dtype=torch.float64, device=device)

        def by_frame(tensors: Tensors) -> Tensors:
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


def _named(prediction: Prediction, batch: Batch) -> Tensors:
    return batch.tensors() | {f"predicted {name}": values for name, values in prediction.items()}
