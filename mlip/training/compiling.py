"""Decide whether a run is compiled, and compile its model and its loss."""

import logging
from typing import TYPE_CHECKING

from torch import nn

from mlip.config.schema import Config
from mlip.core.errors import first_line
from mlip.models.compile.attempt import try_compiling
from mlip.models.potential import Potential
from mlip.optim.schedule import Schedule
from mlip.parallel.world import World
from mlip.system.torch_state import tf32
from mlip.training.loss import BatchLoss, MicrobatchLoss

if TYPE_CHECKING:  # slow to import
    from mlip.models.compile.compiled import CompiledPotential

log = logging.getLogger(__name__)

# Budgets from which `auto` compiles. It goes by the whole budget and no clock, so a resumed run decides the same.
WORTH_STEPS, WORTH_SECONDS = 50_000, 1200


def compile_if_wanted(
    potential: Potential, config: Config, schedule: Schedule, world: World
) -> "CompiledPotential | None":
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


def loss_for(compiled: "CompiledPotential | None", loss: BatchLoss, has_masks: bool) -> MicrobatchLoss:
    """Return `loss.by_frame`, compiled if the potential is. A plugin's loss may not compile."""
    if compiled:
        from mlip.training.compiled_loss import CompiledLoss  # slow to import

        try:
            return CompiledLoss(loss, compiled, has_masks)
        except Exception as error:
            log.warning("not compiling the loss, because it failed: %s", first_line(error))
    return loss.by_frame
