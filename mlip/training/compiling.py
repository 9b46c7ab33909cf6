"""Whether a run is compiled."""

import logging

from mlip.config.schema import Config
from mlip.models.potential import Potential
from mlip.optim.schedule import Schedule

log = logging.getLogger(__name__)

# Budgets from which `auto` compiles. It goes by the whole budget and no clock, so a resumed run decides the same.
WORTH_STEPS, WORTH_SECONDS = 50_000, 1200


def compile_if_wanted(potential: Potential, config: Config, schedule: Schedule) -> None:
    wanted = config.trainer.compile
    if wanted == "false" or (wanted == "auto" and (schedule.steps < WORTH_STEPS or schedule.seconds < WORTH_SECONDS)):
        return
    parallel = config.parallel
    if parallel.is_fsdp and (parallel.wrap != "root" or config.finetune != "full" or config.precision == "bf16"):
        log.warning("not compiling: under FSDP that needs parallel.wrap=root, finetune=full and no bf16")
        return
    log.info("Compiling, which takes minutes the first time; trainer.compile=false skips it")
    potential.try_compiling()
