"""From a request to a run: settle the config, read the data, join the ranks and see that they agree."""

import importlib.util
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mlip.config.overrides import Request
from mlip.config.schema import Config, ParallelConfig, dotted
from mlip.core.errors import UserError
from mlip.core.findings import Finding
from mlip.parallel.agreement import check_agreement
from mlip.parallel.watchdog import watched
from mlip.parallel.world import join
from mlip.readers.sources import Structures
from mlip.system.devices import choose_device
from mlip.system.launcher import Launch, detect_launch
from mlip.system.log import log_file
from mlip.system.memory import explained
from mlip.system.signals import stop_request
from mlip.system.torch_state import tf32
from mlip.training.records import SOURCE_CHECKSUM
from mlip.workflows.train.data import training_data
from mlip.workflows.train.run import Run
from mlip.workflows.train.run_folder import RunFolder
from mlip.workflows.train.settings import Settings, resolve

# These may differ between ranks. The data and the starting model are compared by content.
OF_THE_RANK = ("run_dir", "init_from", "replay", "data.path", "data.cache_dir", "trainer.device", "parallel.timeout")


def run_training(
    request: Request, structures: Structures | None, is_command: bool, findings: Sequence[Finding] = ()
) -> Config:
    """Return the config, with `run_dir` set. Only a command may tune the process's allocator.

    `findings` are what the caller knows of the data. The model keeps them beside those of the data's own audit.
    """
    launch, timeout = detect_launch(os.environ), request.values.get("parallel.timeout", ParallelConfig.timeout)
    with log_file() as start_log, watched(launch, timeout) as watchdog, stop_request().at_once():
        settings = checked_settings(request, launch)
        config = settings.config
        # Before there is a group: a first build of the cache may take longer than any collective may wait.
        dataset = training_data(settings, structures, has_peers=watchdog is not None)
        dataset = replace(
            dataset, findings=[*dataset.findings, *(one for one in findings if one not in dataset.findings)]
        )
        with (
            join(launch, config.trainer.device, timeout, config.parallel.is_fsdp, watchdog) as world,
            tf32(False, world.device),  # whatever the caller has set; only the training passes may use it
        ):
            shared = {key: value for key, value in dotted(config).items() if key not in OF_THE_RANK}
            sets = dataset.named() | {"isolated atoms": dataset.isolated}
            sets |= {f"replay {name}": one for name, one in dataset.replay.named().items()} if dataset.replay else {}
            check_agreement(world, shared | {SOURCE_CHECKSUM: settings.source_checksum}, sets)
            run = Run(settings, request.preset, dataset, world)
            del settings  # or every rank would keep a whole model beside its shard
            size = f"model.width={config.model.width} and model.layers={config.model.layers}"
            with explained(lambda: f"with {size}; make the model smaller, or find more memory", is_fallback=True):
                run.carry_out(start_log, is_command)
    return run.config


def checked_settings(request: Request, launch: Launch) -> Settings:
    """With all that can be refused before the data is read. Nothing is written."""
    settings = resolve(request)
    config = settings.config
    config.parallel.shard_count(launch.size, ranks_on_node=1)
    choose_device(config.trainer.device, launch)
    if config.trainer.tensorboard and not importlib.util.find_spec("tensorboard"):
        raise UserError("trainer.tensorboard=true needs the tensorboard package, which the tensorboard extra installs")
    if config.run_dir and launch.rank == 0:
        RunFolder(Path(config.run_dir).expanduser()).check()
    return settings
