"""Load the old frames that a fine-tune mixes in, so that the model does not forget them."""

import dataclasses
import logging
import os
from pathlib import Path
from typing import Any, ClassVar

from mlip.config.fields import build, field_names
from mlip.config.schema import Config, DataConfig
from mlip.core.conditions import DEFAULT_HEAD
from mlip.core.errors import UserError
from mlip.core.text import first_few, symbols
from mlip.data.dataset import Dataset
from mlip.models.file.model_file import ModelFile
from mlip.preparation.prepare import load_dataset, prepare, ready_to_train
from mlip.workflows.upgrades import upgraded_data_settings

log = logging.getLogger(__name__)

REPLAY = "replay"  # names the replayed frames in metrics, in test sets and in a model's provenance
REPLAY_ZERO = "replay_zero"  # the finding that new and replayed frames count energies from different zeros
_OF_THE_NEW_FRAMES = ("head", "head_weights", "config_type_weights", "train_size", "lone_atom_energies")


@dataclasses.dataclass(frozen=True)
class _ReplayConfig(DataConfig):
    keys_must_occur: ClassVar[bool] = False


def load_replay(config: Config, source: ModelFile, is_resumed: bool, stall_timeout: float) -> Dataset:
    """Return the frames to replay. `source` is the model to start from or, on a resume, the checkpoint's."""
    known, elements, cutoff = source.spec.conditions, source.spec.elements, source.spec.reach.cutoff
    try:
        replay = prepare(_settings(config, source, is_resumed), cutoff, None, stall_timeout, known)
        ready_to_train(replay, elements, is_resumed)
        if unknown := sorted(set(replay.train.elements) - set(elements)):
            raise UserError(f"the starting model does not know {symbols(unknown)}; put such frames with the new ones")
        if known.heads and DEFAULT_HEAD in set(replay.conditions.heads) - set(known.heads):
            raise UserError(f"some frames name no head; give them one of the model's: {first_few(known.heads, 20)}")
    except UserError as error:
        raise UserError(f"replay={config.replay}: {error}") from error
    return replay


def _settings(config: Config, source: ModelFile, is_resumed: bool) -> DataConfig:
    """Return the settings that the frames had if the model has seen them, and else those of the new frames."""
    path = os.path.abspath(os.path.expanduser(str(config.replay)))
    values: dict[str, Any] = dataclasses.asdict(config.data) | dict.fromkeys(_OF_THE_NEW_FRAMES)
    values["group_by"] = DataConfig.group_by
    for recorded in map(source.provenance.get, ["replay"] if is_resumed else ["data", "replay"]):
        if recorded and (is_resumed or (recorded.get("path") and Path(path).is_relative_to(str(recorded["path"])))):
            values = {name: recorded[name] for name in field_names(DataConfig) if name in recorded}
            values = upgraded_data_settings(values) if is_resumed else values
            if not is_resumed and path != recorded["path"]:  # a part may lack what these name
                values |= dict.fromkeys(("head_weights", "config_type_weights", "train_size"))
            break
    return build(_ReplayConfig, values | {"path": path, "cache_dir": config.data.cache_dir}, "data.")


def recorded_replay(model: ModelFile, own: DataConfig) -> Dataset | None:
    """Return the frames that a fine-tuned model replayed, if they are still there. `own` gives the cache's folder."""
    if not (recorded := model.provenance.get("replay")):
        return None
    values = upgraded_data_settings(recorded)
    try:
        settings = build(_ReplayConfig, values | {"cache_dir": own.cache_dir}, "data.")
        return load_dataset(settings, model.spec.reach.cutoff, model.spec.elements, known=model.spec.conditions)
    except UserError as error:
        log.warning("going on without the frames that the model replayed: %s", error)
        return None
