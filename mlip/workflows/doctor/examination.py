"""Run the checks in their order. All ranks take part in each, and come to the same result."""

import contextlib
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from mlip.config.overrides import Request
from mlip.config.schema import Config, TrainerConfig, dotted
from mlip.core.errors import TrainingError, UserError
from mlip.parallel.agreement import check_agreement
from mlip.parallel.watchdog import watched
from mlip.parallel.world import World, join
from mlip.system.allocator import tune_allocator
from mlip.system.devices import choose_device
from mlip.system.installation import cache_root
from mlip.system.launcher import Launch
from mlip.system.signals import stop_request
from mlip.workflows.doctor.folders import LEAST_ROOM, Folder, check_folder
from mlip.workflows.doctor.machine import check_collective, check_compiler, check_driver, list_devices
from mlip.workflows.doctor.report import CheckResult, Report, gravest
from mlip.workflows.doctor.sample import TrialFrames, take_sample
from mlip.workflows.doctor.steps import Trial, check_speed, check_steps, layout
from mlip.workflows.train.settings import Settings, checked_settings, shared_by_ranks

TIMEOUT = 40.0  # seconds, in place of the default parallel.timeout
CACHE_OVER_DATA = 3  # a cache's size over that of its files. It is 2.3 for the XYZ file in docs/performance.md


def examine(request: Request, launch: Launch, report: Report) -> None:
    """Fill in the report. A fault that leaves nothing more to check is raised on all ranks, under `report.check`."""
    timeout = request.values.get("parallel.timeout", TIMEOUT)
    wanted = request.values.get("trainer.device", TrainerConfig.device)
    with watched(launch, timeout) as watchdog, stop_request().at_once(), _with_status_1():
        report.check = "devices"
        choose_device(wanted, launch)
        report.check = "settings"
        settings = checked_settings(request, launch)
        report.add(_describe(settings, launch))
        report.check = "devices"
        with join(launch, wanted, timeout, settings.config.parallel.is_fsdp, watchdog) as world:
            hosts = world.gather(socket.gethostname())
            _examine_machine(settings.config, launch, world, hosts, report)
            sample = _examine_files(settings.config, world, hosts, report)
            _examine_training(settings, sample, world, hosts, report)
            report.finish()  # before any rank exits, at which a launcher may end the others


@contextlib.contextmanager
def _with_status_1() -> Iterator[None]:
    """Turn exit status 2 into the doctor's 1 early, since the watchdog gives all ranks that of the first error."""
    try:
        yield
    except UserError as error:
        raise TrainingError(str(error)) from error


def _describe(settings: Settings, launch: Launch) -> CheckResult:
    config = settings.config
    model = f"{config.model.name} of width {config.model.width}"
    resumes = f"; resumes {config.run_dir}" if settings.record else ""
    message = f"{model}, {config.optimizer.name}, {config.precision}, {layout(config, launch.size)}{resumes}"
    return CheckResult("ok", message, dotted(config))


def _examine_machine(config: Config, launch: Launch, world: World, hosts: list[str], report: Report) -> None:
    report.add(list_devices(world, launch))
    report.check = "driver"
    report.add(gravest(world.gather(check_driver(world.device, config.trainer.device)), hosts))
    report.check = "collective"
    report.add(check_collective(world, len(set(hosts))))
    if world.size > 1:
        report.check = "agreement"
        check_agreement(world, shared_by_ranks(config))
        report.add(CheckResult("ok", "all ranks have the same mlip, torch and settings"))
    report.check = "compiler"
    report.add(gravest(world.gather(check_compiler(world.device, config.trainer.compile)), hosts))


def _examine_files(config: Config, world: World, hosts: list[str], report: Report) -> TrialFrames:
    report.check = "data"
    result, sample = world.on_main(lambda: take_sample(config.data, config.model.cutoff))
    if result.status != "failed" and not os.path.exists(config.data.path):
        result = CheckResult("failed", f"{config.data.path} does not exist; put the data where all nodes see it")
    report.add(gravest(world.gather(result), hosts))
    report.check = "cache"
    needs = max(LEAST_ROOM, CACHE_OVER_DATA * sample.data_bytes)
    cache = Folder(cache_root(config.data.cache_dir), "data.cache_dir or MLIP_CACHE_DIR", is_shared=False, needs=needs)
    report.add(check_folder(cache, world, hosts))
    report.check = "run folder"
    path = world.on_main(lambda: Path(config.run_dir or "runs").expanduser())  # as in a job, rank 0 names it
    report.add(check_folder(Folder(path.absolute(), "run_dir", is_shared=True), world, hosts))
    return sample


def _examine_training(settings: Settings, sample: TrialFrames, world: World, hosts: list[str], report: Report) -> None:
    report.check = "steps"
    if world.device.type == "cpu":  # as `mlip train` does
        tune_allocator(is_sharded=settings.config.parallel.is_fsdp)
    trial = Trial(settings, sample, world)
    report.add(gravest(world.gather(check_steps(trial)), hosts))
    report.check = "speed"
    result, report.advice = check_speed(trial, sample)
    report.add(result)
