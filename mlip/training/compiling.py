"""Whether a run is compiled, and compiling its model and its loss."""

import logging

from torch import nn

from mlip.config.schema import Config
from mlip.core.errors import first_line
from mlip.models.potential import Potential
from mlip.optim.schedule import Schedule
from mlip.parallel.world import World
from mlip.system.torch_state import tf32
from mlip.training.loss import BatchLoss, PieceLoss

log = logging.getLogger(__name__)

# Budgets from which `auto` compiles. It goes by the whole budget and no clock, so a resumed run decides the same.
WORTH_STEPS, WORTH_SECONDS = 50_000, 1200


def compile_if_wanted(potential: Potential, config: Config, schedule: Schedule, world: World) -> None:
    wanted = config.trainer.compile
    if wanted == "false" or (wanted == "auto" and (schedule.steps < WORTH_STEPS or schedule.seconds < WORTH_SECONDS)):
        return
    units: list[nn.Module] = []
    if config.parallel.is_fsdp:
        if config.parallel.wrap == "size" or config.finetune != "full" or config.precision == "bf16":
            log.warning("not compiling: under FSDP that needs parallel.wrap=block or root, finetune=full and no bf16")
            return
        from mlip.parallel.fsdp import sharding_units  # slow to import

        units = sharding_units(potential, config.parallel)
    log.info("Compiling, which takes minutes the first time; trainer.compile=false skips it")
    with tf32(config.trainer.tf32, world.device):
        potential.try_compiling(units, in_rows=world.device.type == "cuda" and potential.backbone.takes_rows)
    # A compiled rank cuts its pieces, and calls FSDP's units, in another way than an uncompiled one.
    compiled = world.gather(potential.compiled is not None)
    if potential.compiled and not all(compiled):
        log.warning("not compiling, because it failed on rank %d", compiled.index(False))
        potential.compiled = None


def loss_for(potential: Potential, loss: BatchLoss, has_masks: bool) -> PieceLoss:
    """`loss.by_frame`, compiled if the potential is. A plugin's loss may not compile."""
    if potential.compiled:
        from mlip.training.compiled_loss import CompiledLoss  # slow to import

        try:
            return CompiledLoss(loss, potential.compiled, has_masks)
        except Exception as error:
            log.warning("not compiling the loss, because it failed: %s", first_line(error))
    return loss.by_frame
