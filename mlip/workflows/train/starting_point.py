"""Choose what a run starts from: its newest checkpoint, the model of `init_from`, or a new model."""

import logging
from dataclasses import dataclass, replace

from mlip.config.schema import Config
from mlip.core.findings import Finding
from mlip.evaluation.tables import error_tables
from mlip.models.file.model_file import ModelFile, read_model
from mlip.models.potential import Potential
from mlip.nn.layers import Role, parameter_roles
from mlip.parallel.storage import stored_names
from mlip.parallel.world import World
from mlip.scoring.scores import score_sets
from mlip.training.start import new_model, trainable_potential
from mlip.workflows.finetune.adaptation import adapted_model
from mlip.workflows.finetune.rate import finetuning_rate
from mlip.workflows.train.checkpoints import Checkpoint
from mlip.workflows.train.data import TrainingData
from mlip.workflows.train.finishing import calculator_for
from mlip.workflows.train.settings import Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StartingPoint:
    potential: Potential  # on the CPU, with gradients only where it is trained
    config: Config  # which has the rate that a new fine-tune has chosen
    checkpoint: Checkpoint | None = None
    findings: tuple[Finding, ...] = ()  # of adapting a model to the data


def starting_point(
    settings: Settings, config: Config, data: TrainingData, checkpoint: Checkpoint | None, world: World
) -> StartingPoint:
    if checkpoint:
        return _resumed(checkpoint, config)
    if settings.source:
        return _adapted(settings.source, settings.chooses_rate, config, data, world)
    return StartingPoint(trainable_potential(new_model(config, data.dataset), config), config)


def _resumed(checkpoint: Checkpoint, config: Config) -> StartingPoint:
    log.info("Resuming from %s", checkpoint.folder)
    model, has_new_elements = read_model(checkpoint.folder), False
    if config.finetune != "full":  # new elements have their tables trained, and only what is trained has an average
        tables = [name for name, role in parameter_roles(model.potential()).items() if role is Role.TABLE]
        has_new_elements = {f"average/{name}" for name in tables} <= stored_names(checkpoint.folder)
    return StartingPoint(trainable_potential(model, config, has_new_elements), config, checkpoint)


def _adapted(source: ModelFile, chooses_rate: bool, config: Config, data: TrainingData, world: World) -> StartingPoint:
    model, findings = adapted_model(source, config, data.datasets, world)
    engine = calculator_for(model, data, world).engine
    before = score_sets(engine, data.tests, world, config.data.max_atoms)
    log.info("Errors before fine-tuning, with refitted reference energies:\n%s", error_tables(before)[0])
    if chooses_rate:  # it goes into the record, so a resume has it as if the user had given it
        rate = finetuning_rate(engine, config, data.dataset, world)
        config = replace(config, optimizer=replace(config.optimizer, lr=rate))
    potential = trainable_potential(model, config, model.spec.elements != source.spec.elements)
    return StartingPoint(potential, config, findings=tuple(findings))
