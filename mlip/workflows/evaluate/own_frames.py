"""Read the test frames of the run that made a model again, from where the model says they were."""

import logging
import os
from typing import Any

from mlip.config.schema import DataConfig, dotted
from mlip.core.conditions import Conditions
from mlip.core.errors import UserError
from mlip.core.findings import Level
from mlip.data.dataset import Dataset
from mlip.data.sampling.heads import check_heads
from mlip.models.file.model_file import ModelFile
from mlip.preparation.evaluation_sets import EvaluationSets
from mlip.preparation.prepare import prepare
from mlip.workflows.upgrades import upgraded_data_settings

log = logging.getLogger(__name__)


def recorded_settings(model: ModelFile) -> dict[str, Any]:
    """Return the `data.*` settings of the model's run."""
    recorded = model.provenance.get("data")
    if not (isinstance(recorded, dict) and recorded.get("path") and "fingerprints" in model.provenance):
        raise UserError("the model does not record its data; give frames, which the command takes as --datadir")
    return dotted({"data": upgraded_data_settings(recorded)})


def own_sets(model: ModelFile, config: DataConfig, cutoff: float, known: Conditions) -> EvaluationSets:
    """Return the sets that the run ended by evaluating, with their heads numbered as in `known`.

    They come with findings only if the model's file holds none about its data.
    """
    if not os.path.exists(config.path):
        raise UserError(f"the model's data is no longer at {config.path}; give frames with --datadir")
    dataset = prepare(config, cutoff, known=model.spec.conditions).numbered(known)
    if changed := _changed_sets(dataset, model.provenance["fingerprints"]):
        raise UserError(
            f"{config.path} no longer gives the run's own frames for {', '.join(changed)}: the files or the data.* "
            "keys have changed, or this release reads them differently. To evaluate what is there now, give it "
            "with --datadir"
        )
    for note in dataset.notes:
        log.info("%s", note)
    if not dataset.tests:
        kind = "validation" if dataset.valid else "training"
        log.warning("the run had no test frames, so its %s frames are evaluated", kind)
    for frames in dataset.reported.values():
        check_heads(frames, known, "--head NAME")
    findings = [] if "findings" in model.provenance else [one for one in dataset.findings if one.level > Level.NOTE]
    return EvaluationSets(dataset.reported, findings)


def _changed_sets(dataset: Dataset, recorded: dict[str, str]) -> list[str]:
    found = {name: frames.fingerprint for name, frames in dataset.named().items()}
    # Test files that are intact remain a fair test, whatever became of the training files.
    needed = {name for name in (*recorded, *found) if name.startswith("test")} or set(dataset.reported)
    return sorted(name for name in needed if found.get(name) != recorded.get(name))
