"""The stages after fitting give the best model its uncertainty and its findings, and report on it."""

import logging
from dataclasses import replace

from mlip.core.findings import Finding, Level, stored
from mlip.data.sampling.heads import commonest_head
from mlip.evaluation.evaluate import evaluate
from mlip.evaluation.label_audit.audit import audit_by_model
from mlip.integrations.calculator import MLIPCalculator
from mlip.models.file.model_file import ModelFile
from mlip.parallel.world import World
from mlip.workflows.calibrate.calibration import calibrated
from mlip.workflows.train.data import TrainingData
from mlip.workflows.train.run_folder import RunFolder

log = logging.getLogger(__name__)

_NO_PROGRESS = (
    "No step beat the starting model on the validation frames, so that model is kept, with refitted "
    "reference energies. Try a lower optimizer.lr, or more steps."
)


def calibrate(model: ModelFile, data: TrainingData, world: World) -> ModelFile:
    """Return the model with an uncertainty."""
    return calibrated(model, data.datasets, world, data.config.inference_precision)


def audit(model: ModelFile, data: TrainingData, world: World) -> ModelFile:
    """Return the model with all that is known of its labels and its training in its provenance."""
    engine = calculator_for(model, data, world).engine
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
    evaluate(calculator_for(model, data, world), data.tests, folder, world, data.config.data.max_atoms)


def calculator_for(model: ModelFile, data: TrainingData, world: World) -> MLIPCalculator:
    head = commonest_head(data.tests.values()) if len(model.spec.conditions.heads) > 1 else None
    device, dtype = str(world.device), data.config.inference_precision
    return MLIPCalculator(model, device=device, dtype=dtype, head=head, uncertainty=model.uncertainty is not None)
