"""The test frames of the run that made a model, read again from where the model says they were."""

import logging
import os
from typing import Any

from mlip.config.fields import field_names
from mlip.config.schema import UNREAD, DataConfig
from mlip.core.conditions import Conditions
from mlip.core.errors import UserError
from mlip.core.findings import Finding, Level
from mlip.data.again import survey_for_model
from mlip.data.cache.store import VERSION
from mlip.data.dataset import Dataset
from mlip.data.frames import Frames
from mlip.data.sampling.heads import check_heads, numbered
from mlip.models.file.model_file import ModelFile

log = logging.getLogger(__name__)


def recorded_settings(model: ModelFile) -> dict[str, Any]:
    """The run's `data.*` keys."""
    recorded = model.provenance.get("data")
    if not (isinstance(recorded, dict) and recorded.get("path") and "fingerprints" in model.provenance):
        raise UserError("the model does not record its data; give frames, which the command takes as --datadir")
    return UNREAD | {f"data.{name}": recorded[name] for name in field_names(DataConfig) if name in recorded}


def own_frames(
    model: ModelFile, config: DataConfig, cutoff: float, known: Conditions, found: list[Finding] | None = None
) -> dict[str, Frames]:
    """Return the sets that the run ended by evaluating, with their heads numbered as in `known`.

    If the model's file is too old to hold the findings about its data, they are added to `found`.
    """
    if not os.path.exists(config.path):
        raise UserError(f"the model's data is no longer at {config.path}; give frames with --datadir")
    recorded = model.provenance["fingerprints"]
    own = model.spec.conditions
    splits = survey_for_model(config, cutoff, lambda dataset: not _changed_sets(dataset, recorded), own)
    if changed := _changed_sets(splits, recorded):
        raise UserError(
            f"{config.path} no longer gives the run's own frames for {', '.join(changed)}: the files or the data.* "
            "keys have changed, or this release reads them differently. To evaluate what is there now, give it "
            "with --datadir"
        )
    if splits.frames.store.version != VERSION:
        log.warning("%s", splits.warnings[0])
    if found is not None and "findings" not in model.provenance:
        found += [one for one in splits.findings if one.level > Level.NOTE]
    for note in splits.notes:
        log.info("%s", note)
    fallback = "valid" if len(splits.valid) else "train"
    if not splits.tests:
        kind = "validation" if fallback == "valid" else "training"
        log.warning("the run had no test frames, so its %s frames are evaluated", kind)
    whole, sets = numbered(splits.frames, known), splits.tests or {fallback: splits.named()[fallback]}
    sets = {name: whole.select(frames.rows) for name, frames in sets.items()}
    for frames in sets.values():
        check_heads(frames, known, "--head NAME")
    return sets


def _changed_sets(dataset: Dataset, recorded: dict[str, str]) -> list[str]:
    found = {name: frames.fingerprint for name, frames in dataset.named().items()}
    # Test files that are intact remain a fair test, whatever became of the training files.
    needed = {name for name in (*recorded, *found) if name.startswith("test")}
    needed = needed or {"valid" if len(dataset.valid) else "train"}
    return sorted(name for name in needed if found.get(name) != recorded.get(name))
