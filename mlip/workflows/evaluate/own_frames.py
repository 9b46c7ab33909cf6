"""Read the frames of the run that made a model again, by what its file records."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mlip.config.schema import DataConfig, build_section, dotted
from mlip.core.conditions import Conditions
from mlip.core.errors import UserError
from mlip.core.findings import Level, refuse
from mlip.core.text import symbols
from mlip.data.dataset import Dataset
from mlip.data.sampling.heads import check_heads
from mlip.models.file.model_file import ModelFile
from mlip.preparation.evaluation_sets import EvaluationSets
from mlip.preparation.prepare import prepare
from mlip.workflows.evaluate.run_settings import READING, fitting_config
from mlip.workflows.finetune.replay import recorded_replay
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


def recorded_datasets(model: ModelFile, overrides: Mapping[str, Any]) -> list[Dataset]:
    """Return the model's own dataset, and after it any that its run replayed.

    `overrides` are `data.*` keys. With `data.path` among them, the frames may be others than the run's.
    """
    dataset = _own_dataset(model, overrides)
    if not (dataset.train.weights > 0).any():
        raise UserError(f"{dataset.config.path} has no training frames; give --datadir those of the model")
    for frames in filter(len, (dataset.train, dataset.valid)):
        check_heads(frames, model.spec.conditions, "data.head=NAME")
        if unknown := symbols(sorted(set(frames.elements) - set(model.spec.elements))):
            raise UserError(f"{dataset.config.path} has {unknown}, which the model does not know; give its own frames")
    replay = recorded_replay(model, dataset.config)
    return [dataset, replay.numbered(dataset.conditions)] if replay else [dataset]


def _own_dataset(model: ModelFile, overrides: Mapping[str, Any]) -> Dataset:
    recorded, fingerprints = model.provenance.get("data", {}), model.provenance.get("fingerprints", {})
    settings = dotted({"data": upgraded_data_settings(recorded)}) if recorded else {}
    if "data.path" not in overrides and not os.path.exists(path := str(recorded.get("path") or "")):
        where = f"is no longer at {path}" if path else "was not read from a path"
        raise UserError(f"the model's training data {where}; give it with --datadir")
    config = build_section("data", settings | dict(overrides))
    cutoff, known = model.spec.reach.cutoff, model.spec.conditions
    try:
        dataset = prepare(config, cutoff, known=known)
        if all(dataset.named()[name].fingerprint == fingerprints.get(name) for name in ("train", "valid")):
            return dataset
    except UserError:
        if "data.path" not in overrides:  # other files need not have the run's keys
            raise
    difference = f"{config.path} does not give the training and validation frames of the model's run"
    if "data.path" not in overrides:
        raise UserError(f"{difference} any more. To calibrate on what is there now, give it with --datadir")
    fitting = fitting_config(model, overrides)
    dataset = prepare(replace(config, **{name: getattr(fitting, name) for name in READING}), cutoff, known=known)
    refuse(dataset.findings, config.accept)
    log.warning("%s. If the model was trained on these validation frames, its uncertainty is too low", difference)
    return dataset
