"""From a request to a run: settle the config, read the data, join the ranks and see that they agree."""

import importlib.util
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mlip.config.overrides import Request
from mlip.config.schema import Config, ParallelConfig, dotted
from mlip.data.dataset import NOTHING_KNOWN, Dataset, keys_present, ready_to_train, survey_dataset
from mlip.data.readers.sources import Structures
from mlip.errors import UserError
from mlip.findings import Finding, Level, stored
from mlip.guest import tf32
from mlip.memory import explained
from mlip.models.ewald import NO_WIRES
from mlip.models.file import ModelFile
from mlip.parallel.agreement import check_agreement
from mlip.parallel.devices import choose_device
from mlip.parallel.heartbeat import LEAST_SILENCE
from mlip.parallel.launcher import Launch, detect_launch
from mlip.parallel.watchdog import watched
from mlip.parallel.world import join
from mlip.quantities import CHARGES, DIPOLE
from mlip.signals import stop_request
from mlip.training.log import log_file
from mlip.training.records import SOURCE_CHECKSUM
from mlip.training.replay import REPLAY_ZERO, load_replay, with_replay
from mlip.training.resumed_data import resumed_data
from mlip.training.run import Run
from mlip.training.run_folder import RunFolder
from mlip.training.settings import Settings, resolve

INHERITED = "starting_model"  # the name of a finding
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


def training_data(settings: Settings, structures: Structures | None, has_peers: bool = False) -> Dataset:
    config, source = settings.config, settings.source
    elements, known = (source.spec.elements, source.spec.conditions) if source else ((), NOTHING_KNOWN)
    # The cache's builder may be a rank that has fallen silent, which the watchdog can name.
    patience = config.parallel.timeout + (2 * LEAST_SILENCE if has_peers else 0)
    replay = load_replay(config, source, settings.record, patience) if source and config.replay else None
    known = replay.conditions if replay else known
    if settings.record and structures is None:
        dataset = resumed_data(settings.record, config, patience, known)
    else:
        dataset = survey_dataset(config.data, config.model.cutoff, structures, patience, known)
    dataset = ready_to_train(dataset, elements, is_resumed=bool(settings.record))
    dataset = with_replay(dataset, replay) if replay else dataset
    if source:
        dataset = replace(dataset, findings=[*dataset.findings, *_inherited(source, bool(settings.record))])
    _check_labels(config, dataset)
    if config.model.electrostatics:
        _check_electrostatics(config, dataset)
    return dataset


def _inherited(source: ModelFile, is_resumed: bool) -> list[Finding]:
    """Return what a fine-tune keeps of its starting model's findings or, on a resume, of its own checkpoint's."""
    findings = stored(source.provenance)
    if is_resumed:  # only the start of a fine-tune can find these
        return [one for one in findings if one.name in (REPLAY_ZERO, INHERITED)]
    failures = (one for one in findings if one.level == Level.FAIL)
    return [
        Finding(Level.CAUTION, f"The starting model had wrong labels. {one.text}", name=INHERITED) for one in failures
    ]


def _check_labels(config: Config, dataset: Dataset) -> None:
    labels = dataset.train.labels
    if any(config.loss.weight(name) for name in labels if name not in config.side_labels):
        return
    if all(name in config.side_labels for name in labels):
        raise UserError(f"the training frames have only {' and '.join(labels)}; set loss.{labels[0]}=1 to train on it")
    labels = [name for name in labels if name not in config.side_labels]
    raise UserError(f"the training frames have only {' and '.join(labels)}, whose loss weight is 0; raise it")


def _check_electrostatics(config: Config, dataset: Dataset) -> None:
    if not any(config.loss.weight(label.name) and label.name in dataset.mixed.labels for label in (DIPOLE, CHARGES)):
        raise UserError(
            "model.electrostatics=true needs labels to fit its charges to, with a loss weight above 0: atomic charges, "
            "or the dipoles of neutral molecules. Energies alone do not determine charges. Name the labels with "
            f"data.charges_key or data.dipole_key. {keys_present(dataset.frames)}"
        )
    for frames in (dataset.mixed, dataset.valid, *dataset.tests.values()):
        if (is_wire := frames.column("pbc").sum(axis=1) == 1).any():
            raise UserError(f"{frames.origin(int(is_wire.argmax()))}: {NO_WIRES}")
