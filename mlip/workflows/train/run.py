"""The training workflow resolves the settings, fits a model, calibrates it, audits its labels and reports on it."""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from mlip.config.overrides import Request
from mlip.config.schema import Config, ParallelConfig, dotted
from mlip.core.errors import Stopped
from mlip.core.findings import Finding, Level, stored
from mlip.data.sampling.heads import commonest_head
from mlip.evaluation.evaluate import evaluate
from mlip.evaluation.label_audit.audit import audit_by_model
from mlip.inference.select import select_engine
from mlip.integrations.calculator import MLIPCalculator
from mlip.models.file.model_file import ModelFile, read_model
from mlip.optim.schedule import Schedule
from mlip.parallel.agreement import check_agreement
from mlip.parallel.watchdog import watched
from mlip.parallel.world import World, join
from mlip.readers.formats import READER_VERSION
from mlip.readers.sources import Structures
from mlip.system.launcher import detect_launch
from mlip.system.log import StartLog, log_file
from mlip.system.memory import explained
from mlip.system.signals import stop_request
from mlip.system.torch_state import tf32
from mlip.workflows.calibration import calibrated
from mlip.workflows.train.checkpointer import FolderCheckpointer
from mlip.workflows.train.data import TrainingData, load_training_data
from mlip.workflows.train.fitting import fit_in_folder, starting_point
from mlip.workflows.train.record import SOURCE_CHECKSUM, Record
from mlip.workflows.train.run_folder import Checkpoint, RunFolder, claimed, make_run_folder
from mlip.workflows.train.settings import Settings, checked_settings, shared_by_ranks

log = logging.getLogger(__name__)

_NO_PROGRESS = (
    "No step beat the starting model on the validation frames, so that model is kept, with refitted "
    "reference energies. Try a lower optimizer.lr, or more steps."
)


def run_training(
    request: Request,
    structures: Structures | None,
    is_command: bool,
    findings: Sequence[Finding] = (),
    is_sequel: bool = False,
) -> Config:
    """Begin or resume a run, and return its config with `run_dir` set. Only a command tunes the process's allocator.

    `findings` are what the caller knows of the data. The model keeps them beside those of the data's own audit.
    With `is_sequel`, the data extends that of `init_from`, and the result must have learnt it.
    """
    with log_file() as start_log, ExitStack() as held:
        settings, data, world = _resolve(request, structures, findings, held)
        folder = RunFolder(world.on_main(lambda: make_run_folder(data.config.run_dir)))
        data = replace(data, config=replace(data.config, run_dir=str(folder.path)))
        record = record_of(settings, data)
        if world.on_main(lambda: _is_finished(folder, record, data)):
            log.info("The run in %s is finished; nothing was changed. A longer budget carries it on.", folder.path)
            return data.config
        held.enter_context(_with_hints(data.config))
        checkpoint = world.on_main(lambda: _open(folder, record, data, held, start_log))
        data.log_summary(settings.weighted_labels)

        saver = FolderCheckpointer(folder, record, {}, world)
        potential, data = starting_point(settings, data, checkpoint, saver, is_sequel)
        saver = replace(saver, record=record_of(settings, data), provenance=data.provenance())
        del settings  # or every rank would keep the whole model of `init_from` beside its shard
        fit_in_folder(potential, checkpoint, data, saver, is_command, is_sequel)
        del potential  # before the best model is built on its device

        best = world.on_main(lambda: read_model(folder.model))
        best = calibrate(best, data, world)
        best = audit(best, data, world)
        world.on_main(lambda: folder.write_model(best))
        report(best, data, folder, world)
        log.info("Model: %s", folder.model)
        return data.config


def calibrate(model: ModelFile, data: TrainingData, world: World) -> ModelFile:
    """Return the model with an uncertainty."""
    return calibrated(model, data.datasets, world, data.config.inference_precision)


def audit(model: ModelFile, data: TrainingData, world: World) -> ModelFile:
    """Return the model with all that is known of its labels and its training in its provenance."""
    engine = select_engine(model, str(world.device), data.config.inference_precision, native=False)
    # The model may date from before a resume, and so from a release that found less in the data.
    findings = [*stored(model.provenance), *data.findings]
    findings += audit_by_model(engine, data.dataset, world, data.config.data.max_atoms)
    if not model.provenance["step"]:
        findings.append(Finding(Level.CAUTION, _NO_PROGRESS, name="no_progress"))
    by_text = {finding.text: finding.to_json() for finding in findings}
    return replace(model, provenance={**model.provenance, "findings": list(by_text.values())})


def report(model: ModelFile, data: TrainingData, folder: RunFolder, world: World) -> None:
    """Evaluate the model on the test sets, and write the results, which mark the run as finished."""
    log.info("Errors of the best model, from step %d:", model.provenance["step"])
    head = commonest_head(data.tests.values()) if len(model.spec.conditions.heads) > 1 else None
    device, dtype = str(world.device), data.config.inference_precision
    calculator = MLIPCalculator(model, device=device, dtype=dtype, head=head, uncertainty=model.uncertainty is not None)
    evaluate(calculator, data.tests, folder, world, data.config.data.max_atoms)


def record_of(settings: Settings, data: TrainingData) -> Record:
    inputs = {SOURCE_CHECKSUM: settings.source_checksum} | data.inputs()
    recorded = json.loads(json.dumps(dotted(data.config)))  # in the types that a checkpoint gives back
    return Record(recorded, settings.preset, inputs, READER_VERSION)


def _resolve(
    request: Request, structures: Structures | None, findings: Sequence[Finding], held: ExitStack
) -> tuple[Settings, TrainingData, World]:
    """Settle the config, read the data, join the ranks for as long as `held` lasts, and check that they agree."""
    launch, timeout = detect_launch(os.environ), request.values.get("parallel.timeout", ParallelConfig.timeout)
    watchdog = held.enter_context(watched(launch, timeout))
    held.enter_context(stop_request().at_once())
    settings = checked_settings(request, launch)
    # The data comes before the group: a first build of the cache may take longer than any collective may wait.
    data = load_training_data(settings, structures, has_peers=watchdog is not None).with_findings(findings)
    config = settings.config
    world = held.enter_context(join(launch, config.trainer.device, timeout, config.parallel.is_fsdp, watchdog))
    held.enter_context(tf32(False, world.device))  # whatever the caller has set; only training passes may use it
    check_agreement(world, shared_by_ranks(config) | {SOURCE_CHECKSUM: settings.source_checksum} | data.digests())
    return settings, data, world


def _is_finished(folder: RunFolder, record: Record, data: TrainingData) -> bool:
    """Return whether the folder holds this run with its budget spent. Refuse another run's results. Write nothing."""
    if not folder.results.exists() or not (checkpoint := folder.newest_checkpoint()):
        return False
    checkpoint.record.check_resume(record, data.labels, folder.path)
    schedule = Schedule.from_config(data.config.trainer, data.sampler.steps_per_epoch)
    return folder.model.exists() and checkpoint.progress.is_over(schedule, data.config.trainer.patience)


def _open(
    folder: RunFolder, record: Record, data: TrainingData, held: ExitStack, to_log: StartLog
) -> Checkpoint | None:
    """Own the folder for as long as `held` lasts, and rewind it to the checkpoint that is returned, if it has one."""
    held.enter_context(claimed(folder, "training"))
    folder.check()
    checkpoint = folder.newest_checkpoint()
    if checkpoint and (changes := checkpoint.record.check_resume(record, data.labels, folder.path)):
        log.warning("the run carries on with other settings (%s)", "; ".join(changes))
    folder.rewind(checkpoint)
    to_log(folder.path / "train.log")
    folder.write_config(data.config)
    folder.write(folder.path / "split.json", json.dumps(data.dataset.split))
    return checkpoint


@contextmanager
def _with_hints(config: Config) -> Iterator[None]:
    """Say how to resume after a stop, and what to change where memory runs out and nothing else explains it."""
    size = f"model.width={config.model.width} and model.layers={config.model.layers}"
    try:
        with explained(lambda: f"with {size}; make the model smaller, or find more memory", is_fallback=True):
            yield
    except Stopped as stop:
        reason = str(stop).partition(";")[0]
        raise type(stop)(f"{reason}; repeat the command with run_dir={config.run_dir} to resume") from None
