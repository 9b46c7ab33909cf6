"""Read the frames that a model was trained and validated on again, by what its file records."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mlip.config.schema import build_section, dotted
from mlip.core.errors import UserError
from mlip.core.findings import refuse
from mlip.core.text import symbols
from mlip.data.dataset import Dataset
from mlip.data.sampling.heads import check_heads
from mlip.models.file.model_file import ModelFile
from mlip.preparation.prepare import prepare
from mlip.workflows.evaluate.run_settings import READING, fitting_config
from mlip.workflows.finetune.replay import recorded_replay
from mlip.workflows.upgrades import upgraded_data_settings

log = logging.getLogger(__name__)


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
