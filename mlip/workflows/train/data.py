"""The data of a training run."""

from dataclasses import replace

from mlip.config.schema import Config
from mlip.core.errors import UserError
from mlip.core.findings import Finding, Level, stored
from mlip.core.quantities import CHARGES, DIPOLE
from mlip.data.dataset import NOTHING_KNOWN, Dataset, keys_present, ready_to_train, survey_dataset
from mlip.models.file.model_file import ModelFile
from mlip.models.terms.ewald import NO_WIRES
from mlip.parallel.heartbeat import LEAST_SILENCE
from mlip.readers.sources import Structures
from mlip.workflows.finetune.replay import REPLAY_ZERO, load_replay, with_replay
from mlip.workflows.train.resumed_data import resumed_data
from mlip.workflows.train.settings import Settings

INHERITED = "starting_model"  # the name of a finding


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
