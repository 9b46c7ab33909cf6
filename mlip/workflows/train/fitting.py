"""Build the trainer of a run, and fit it with the run's folder as the place for its checkpoints and metrics."""

import logging
import math
from dataclasses import asdict
from typing import Any

import torch

from mlip.config.schema import Config
from mlip.core.version import __version__
from mlip.optim.schedule import Schedule
from mlip.parallel.storage import load_slices
from mlip.parallel.world import World
from mlip.system.allocator import tune_allocator
from mlip.training.compiling import compile_if_wanted
from mlip.training.loop import baseline, fit
from mlip.training.progress import Progress
from mlip.training.trainer import NonFiniteLoss, Trainer
from mlip.training.validator import Validator
from mlip.workflows.train.checkpointer import FolderCheckpointer
from mlip.workflows.train.data import TrainingData
from mlip.workflows.train.monitor import Monitor
from mlip.workflows.train.record import Record
from mlip.workflows.train.run_folder import RunFolder
from mlip.workflows.train.starting_point import StartingPoint

log = logging.getLogger(__name__)


def fit_in_folder(
    start: StartingPoint, data: TrainingData, record: Record, folder: RunFolder, world: World, is_command: bool
) -> None:
    """Train until the run is over, and leave its best model in the folder."""
    config, potential = start.config, start.potential.to(world.device)
    world.on_main(lambda: folder.write_config(config))  # again, since a fine-tune may have chosen its rate
    schedule = Schedule.from_config(config.trainer, data.sampler.steps_per_epoch)
    compiled = compile_if_wanted(potential, config, schedule, world)
    trainer = Trainer(config, potential, data.frames, data.sampler, world, compiled)
    if is_command and world.device.type == "cpu":
        tune_allocator(is_sharded=config.parallel.is_fsdp)
    if start.checkpoint:
        load_slices(start.checkpoint.folder, trainer.state())
    _describe(trainer, schedule)

    validator = Validator(data.validation())
    checkpointer = FolderCheckpointer(folder, record, _provenance(config, data), world)
    if start.checkpoint:
        progress = start.checkpoint.progress
    else:
        progress = baseline(trainer, validator, checkpointer) if config.init_from else Progress()
    monitor = Monitor(folder, config.trainer, schedule, progress, validator.parts) if world.is_main else None
    try:
        fit(trainer, schedule, validator, checkpointer, progress, monitor)
    except NonFiniteLoss as error:
        if not folder.model.exists():
            raise
        raise NonFiniteLoss(f"{error}. The last good model is {folder.model}") from None
    finally:
        if monitor:
            monitor.close()


def _provenance(config: Config, data: TrainingData) -> dict[str, Any]:
    """Return what a model file says of its run. It has no layout, folder or time, so equal runs give equal files."""
    return {
        "mlip": __version__,
        "torch": str(torch.__version__),
        "seed": config.seed,
        "precision": config.precision,
        "optimizer": asdict(config.optimizer),
        "loss": asdict(config.loss),
        "init_from": config.init_from and {"model": config.init_from, "finetune": config.finetune},
    } | data.provenance()


def _describe(trainer: Trainer, schedule: Schedule) -> None:
    config, world, batch_size = trainer.config, trainer.world, trainer.plan.batch_size
    count = sum(shard.shape.numel() for shard in trainer.strategy.shards)
    trainable = sum(shard.shape.numel() for shard in trainer.strategy.trainable)
    log.info("Model: %s, %s parameters, %s of them trained", config.model.name, f"{count:,}", f"{trainable:,}")
    if batch_size < world.size:
        log.warning("data.batch_size=%d leaves some of the %d ranks idle", batch_size, world.size)
    limits = {"steps": schedule.steps, "s": schedule.seconds}
    budget = " or ".join(f"{limit:,.0f} {unit}" for unit, limit in limits.items() if limit < math.inf)
    layout = config.parallel.name.replace("auto", "ddp") if world.size > 1 or config.parallel.is_fsdp else "alone"
    log.info(
        f"Training: {budget} with {config.optimizer.name}, batch size {batch_size}, {config.precision}, "
        f"on {world.size} × {world.device.type} ({layout}), in {config.run_dir}"
    )
