"""From a request to a run: settle the config, read the data and join the ranks."""

import contextlib
import importlib.util
import logging
import os

from mlip.config.overrides import Request
from mlip.config.schema import Config
from mlip.data.dataset import load_dataset
from mlip.data.readers.sources import Structures
from mlip.errors import UserError
from mlip.guest import tf32
from mlip.parallel.launcher import detect_launch
from mlip.parallel.world import choose_device, join
from mlip.training.log import StartLog, log_file
from mlip.training.run import Run
from mlip.training.settings import resolve
from mlip.training.signals import Stopped, stop_requests

log = logging.getLogger(__name__)


def run_training(request: Request, structures: Structures | None, is_command: bool) -> Config:
    """Returns the config, with `run_dir` set. Only a command may take the process's signals and allocator."""
    with log_file() as start_log:
        return _train(request, structures, is_command, start_log)


def _train(request: Request, structures: Structures | None, is_command: bool, start_log: StartLog) -> Config:
    (config, source), launch = resolve(request), detect_launch(os.environ)
    parallel, stopped = config.parallel, None
    parallel.shard_count(launch.size, ranks_on_node=1)
    device = choose_device(config.trainer.device, launch)
    if config.trainer.tensorboard and not importlib.util.find_spec("tensorboard"):
        raise UserError("trainer.tensorboard=true needs the tensorboard package, which the tensorboard extra installs")
    # Before the ranks meet: a first build of the cache may take longer than any collective may wait.
    known = source.spec.elements if source else ()
    dataset = load_dataset(config.data, config.model.cutoff, known, structures, parallel.timeout)
    if not any(map(config.loss.weight, labels := dataset.train.labels)):
        raise UserError(f"the training frames have only {' and '.join(labels)}, whose loss weight is 0; raise it")

    with (
        stop_requests(is_command) as stop_requested,
        join(launch, config.trainer.device, parallel.timeout, needs_group=parallel.is_fsdp) as world,
        tf32(config.trainer.tf32) if device.type == "cuda" else contextlib.nullcontext(),
    ):
        run = Run(config, request.preset, dataset, source, world)
        del source
        try:
            run.carry_out(start_log, stop_requested, is_command)
        except Stopped as stop:  # all ranks agreed on it, so they can part in good order first
            stopped = Stopped(f"{stop}; repeat the command with run_dir={run.folder.path} to resume")
    if stopped:
        raise stopped
    return run.config
