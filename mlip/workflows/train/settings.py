"""Settle the config of a run: its command counts first, then a stopped run's record, and then the defaults."""

import dataclasses
import importlib.util
import logging
import os
from typing import Any

from mlip.config.overrides import Request, shipped
from mlip.config.schema import AUTO, BUDGET, Config, ModelConfig, build_config, build_section, dotted, foreign_keys
from mlip.core.errors import UserError
from mlip.core.quantities import LABELS
from mlip.models.file.model_file import MODEL_NAME, ModelFile, find_model, read_model
from mlip.optim.roles import check_mup
from mlip.system.atomic import checksum
from mlip.system.devices import choose_device
from mlip.system.launcher import Launch
from mlip.workflows.finetune.rate import CHOSEN
from mlip.workflows.train.record import SOURCE_CHECKSUM, Record
from mlip.workflows.train.run_folder import Checkpoint, RunFolder
from mlip.workflows.upgrades import UNKNOWN_PRESET

log = logging.getLogger(__name__)

# These belong to the job and its machine, so they never come from the record.
_OF_THE_JOB = ("run_dir", "data.cache_dir", "trainer.device", "parallel.")
# These may differ between ranks. The data and the starting model are compared by content.
_OF_THE_RANK = ("run_dir", "init_from", "replay", "data.path", "data.cache_dir", "trainer.device", "parallel.timeout")
# A command that changes one key of such a group sets the whole group anew.
_GROUPS = (BUDGET, ("trainer.precision", "parallel.mixed_precision"))


@dataclasses.dataclass(frozen=True)
class Settings:
    config: Config
    preset: str | None  # the shipped experiment that the command named
    checkpoint: Checkpoint | None  # of the run that is resumed
    # With `init_from`: that model or, on a resume, the checkpoint's, which has its architecture and its elements.
    source: ModelFile | None
    source_checksum: int | None  # of the file that the run began with
    to_choose: frozenset[str]  # the keys that a new run may choose, which are those that the user does not give
    weighted_labels: tuple[str, ...]  # those to which this command's own words give a loss weight above 0

    @property
    def record(self) -> Record | None:
        return self.checkpoint.record if self.checkpoint else None


def checked_settings(request: Request, launch: Launch) -> Settings:
    """Return the settings, after refusing all that can be refused before the data is read. Write nothing."""
    settings = resolve(request)
    config = settings.config
    config.parallel.shard_count(launch.size, ranks_on_node=1)
    choose_device(config.trainer.device, launch)
    if config.trainer.tensorboard and not importlib.util.find_spec("tensorboard"):
        raise UserError("trainer.tensorboard=true needs the tensorboard package, which the tensorboard extra installs")
    if config.run_dir and launch.rank == 0:
        RunFolder(config.run_dir).check()
    return settings


def shared_by_ranks(config: Config) -> dict[str, Any]:
    """Return the settings on which all ranks must agree, by dotted key."""
    return {key: value for key, value in dotted(config).items() if key not in _OF_THE_RANK}


def resolve(request: Request) -> Settings:
    values, run_dir = dict(request.values), request.values.get("run_dir")
    checkpoint = RunFolder(run_dir).glance_at_newest() if run_dir else None
    if checkpoint:
        values = _over_record(request, checkpoint.record)
    values.setdefault("data.path", str(shipped("data/methanol")))
    if values.get("replay") not in (None, "", AUTO):  # a resume may start in another folder
        values["replay"] = os.path.abspath(os.path.expanduser(values["replay"]))
    source, source_checksum = _source(values["init_from"], checkpoint) if values.get("init_from") else (None, None)
    # A preset may be meant for another architecture, and the rest of it still applies.
    name = source.spec.arguments.name if source else values.get("model.name", ModelConfig.name)
    for key in foreign_keys(name, values).keys() - request.typed:
        del values[key]
    config = build_config(_with_architecture_of(source, values, request) if source else values)
    check_mup(config.model, config.optimizer)
    to_choose = CHOSEN - (values.keys() - request.preset_keys)
    typed = (label.name for label in LABELS if f"loss.{label.name}" in request.typed)
    weighted = tuple(label for label in typed if getattr(config.loss, label))
    return Settings(config, request.preset, checkpoint, source, source_checksum, to_choose, weighted)


def _source(init_from: str, checkpoint: Checkpoint | None) -> tuple[ModelFile, int]:
    """Return the model to start from and its checksum. A resume takes its checkpoint's, unless it names another."""
    if checkpoint and (recorded := checkpoint.record.inputs[SOURCE_CHECKSUM]) is not None:
        model = read_model(checkpoint.folder)
        if _model_path(init_from) == _model_path(checkpoint.record.settings["init_from"]):
            try:
                fate = "" if checksum(find_model(init_from)) == recorded else "has changed"
            except (UserError, OSError):
                fate = "is gone"
            if fate:
                log.warning("init_from=%s %s since the run began; it carries on from its checkpoint", init_from, fate)
            return model, recorded
    return read_model(init_from), checksum(find_model(init_from))


def _model_path(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path)).removesuffix(f"/{MODEL_NAME}")


def _over_record(request: Request, record: Record) -> dict[str, Any]:
    said, recorded = dict(request.values), record.settings
    # A shipped preset is a set of defaults, which may have changed since the run began with it.
    is_same_preset = record.preset in (request.preset, UNKNOWN_PRESET)
    for key in sorted(request.preset_keys & recorded.keys()) if is_same_preset else ():
        if (value := said.pop(key)) != recorded[key]:
            log.warning("the run keeps its %s=%s; experiment=%s has %s", key, recorded[key], request.preset, value)
    if said.get("data.batch_size") is None:
        said.pop("data.batch_size", None)

    changed = {key for key, value in said.items() if recorded.get(key, value) != value}
    # Under another name, a section has other keys and defaults. Such a resume is refused later, with the difference.
    afresh = [key.removesuffix("name") for key in changed if key.endswith(".name")]
    afresh += [key for group in _GROUPS if changed & set(group) for key in group]
    kept = {key: value for key, value in recorded.items() if not key.startswith(_OF_THE_JOB)}
    kept["parallel.mixed_precision"] = recorded.get("parallel.mixed_precision")
    if not os.path.exists(kept.get("data.path", "")):  # frames in memory, or shipped ones that have moved with mlip
        kept.pop("data.path", None)
    return {key: value for key, value in kept.items() if not key.startswith(tuple(afresh))} | said


def _with_architecture_of(source: ModelFile, values: dict[str, Any], request: Request) -> dict[str, Any]:
    found = {f"model.{name}": value for name, value in dataclasses.asdict(source.spec.arguments).items()}
    asked = build_section("model", found | values | {"model.name": found["model.name"]})  # typed and checked
    for key in sorted(found.keys() & values.keys() & request.values.keys()):
        value = values[key] if key == "model.name" else getattr(asked, key.removeprefix("model."))
        if value != found[key] and key in request.typed:
            raise UserError(f"{key}={value} contradicts init_from, whose model has {found[key]}; drop it")
        if value != found[key]:
            log.warning("init_from has %s=%s, so the preset's %s is not used", key, found[key], value)
    return values | found
