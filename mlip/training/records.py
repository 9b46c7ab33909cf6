"""What a run writes down about itself, and which changes a resume may make to it."""

import contextlib
import dataclasses
import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import yaml
from ase.data import chemical_symbols

import mlip
from mlip.audit.summary import frames_by_element
from mlip.config.schema import BUDGET, UNREAD, Config, dotted
from mlip.core.errors import UserError
from mlip.core.quantities import LABELS
from mlip.data.cache.store import IN_CONTENT_HASH
from mlip.data.dataset import Dataset
from mlip.models.file.model_file import MODEL_NAME, read_model
from mlip.readers.conventions import DEFAULTS as CONVENTIONS

SOURCE_CHECKSUM = "init_from (checksum)"
REPLAYED = "replay fingerprint"

# The keys that choose, mask and weigh frames, with the values that hold for a run whose record lacks them.
_SELECTION = {
    "data.train_size": None,
    "data.drop_outliers": "false",
    "data.mask_fixed_atoms": False,
    "data.config_type_weights": None,
    "data.head_weights": None,
    "data.unpaired_key": None,
    **UNREAD,
}
_OF_OLDER_RECORDS = {
    "trainer.best_margin": 0.0,
    "model.electrostatics": False,
    **{f"data.{key}": None for key in CONVENTIONS},
    "data.use_lone_atoms": True,
    "data.element_names": None,
    "data.keep_unconverged": False,
}
# Keys, or whole sections, that a resume may not change. With another loss, the best loss so far would mean nothing.
_FIXED = (
    *("model.", "loss.", "seed", "finetune", "lora_rank", "data.batch_size", "optimizer.name", "optimizer.block_"),
    *_SELECTION,
)
# Those that it may change, with another result. The rest do not bear on it, or only through the data's fingerprint.
_REMARKED = (
    *("optimizer.", *BUDGET, "trainer.warmup", "trainer.ema_decay", "trainer.clip_norm", "trainer.patience"),
    *("trainer.best_margin", "trainer.validate_every", "trainer.precision", "trainer.tf32", "parallel.mixed_precision"),
)


@dataclass(frozen=True)
class Record:
    """Checkpoints hold these keys, so one can be added but never renamed."""

    settings: dict[str, Any]  # the whole config, by dotted key
    preset: str | None  # the shipped experiment that the command named; "unknown" in format 1
    inputs: dict[str, Any]  # the data and the starting model
    cache_version: int = 0  # of the frames, which says how their files were read; 0 if the record is too old to say

    @classmethod
    def of_run(cls, config: Config, preset: str | None, dataset: Dataset, source_checksum: int | None) -> "Record":
        replayed = dataset.replay and f"{dataset.replay.fingerprint}-{_of_conditions(dataset.replay)}"
        inputs = {SOURCE_CHECKSUM: source_checksum, **data_inputs(config, dataset), REPLAYED: replayed}
        settings = json.loads(json.dumps(dotted(config)))  # in the types that a checkpoint gives back
        return cls(settings, preset, inputs, dataset.frames.store.version)

    @classmethod
    def of_format_1(cls, identity: dict[str, Any], folder: Path) -> "Record":
        """Such a checkpoint has only what was fixed. Its model and the run's config.yaml have the rest."""
        settings: dict[str, Any] = {"trainer.warmup": 0.03, "trainer.ema_decay": 0.99, "trainer.clip_norm": 50.0}
        provenance = read_model(folder / MODEL_NAME).provenance
        settings |= dotted({name: provenance[name] for name in ("optimizer", "data")})
        # Without that file, or with one that is damaged, the command must say what is not a default.
        with contextlib.suppress(OSError, yaml.YAMLError, AttributeError, KeyError):
            saved = dotted(yaml.safe_load((folder.parents[1] / "config.yaml").read_bytes()))
            if not any(saved[key] for key in BUDGET):
                saved["trainer.max_epochs"] = 40
            settings |= saved
        identity = dotted(identity | {"optimizer": {"name": identity["optimizer"]}})
        inputs = {key: value for key, value in identity.items() if not key.startswith(_FIXED)}
        settings |= {key: value for key, value in identity.items() if key not in inputs} | {"loss.name": "absolute"}
        if settings["model.max_l"] is None:
            del settings["model.max_l"]
        return cls(settings, "unknown", inputs)

    def whole_settings(self) -> dict[str, Any]:
        """The run did not train on labels that were declared after it began, nor use keys that came later."""
        unweighted = {f"loss.{label.name}": 0.0 for label in LABELS}
        return unweighted | _SELECTION | _OF_OLDER_RECORDS | self.settings

    def check_resume(self, new: "Record", dataset: Dataset, folder: Path) -> list[str]:
        """Refuse `new` if it is another run. Returns the changes that are allowed, but bear on the result."""
        refused, remarked = self.changes(new, {*dataset.train.labels, *dataset.valid.labels})
        if refused:
            raise UserError(
                f"{folder} holds a different run:\n  " + "\n  ".join(refused) + "\n"
                "Undo that to resume it, or choose a new run_dir (init_from starts from its model)"
            )
        return remarked

    def changes(self, new: "Record", labels: Collection[str]) -> tuple[list[str], list[str]]:
        """Those that make `new` another run, and those that only change how it goes on. The data has these `labels`."""
        unused = {f"loss.{label.name}" for label in LABELS if label.name not in labels}
        if self.settings["finetune"] != "lora":
            unused.add("lora_rank")
        if self.settings["optimizer.name"] not in ("soap", "shampoo"):
            unused |= {"optimizer.block_size", "optimizer.precondition_every"}
        inputs = {REPLAYED: None} | self.inputs
        before, after = self.whole_settings() | inputs, new.settings | new.inputs
        changed = {
            key: f"{key.removesuffix('.name')}: was {old}, now {after[key]}"
            for key, old in before.items()
            if key not in unused and after.get(key, old) != old
        }
        refused = [text for key, text in changed.items() if key.startswith(_FIXED) or key in inputs]
        return refused, [text for key, text in changed.items() if key.startswith(_REMARKED)]


def data_inputs(config: Config, dataset: Dataset) -> dict[str, Any]:
    """What tells the run's own frames from any others."""
    inputs = {
        "training frames": len(dataset.train),
        "validation frames": len(dataset.valid),
        "data fingerprint": dataset.fingerprint,
        "fingerprint of heads, charges and spins": _of_conditions(dataset),
    }
    for label in LABELS:
        if label.name not in IN_CONTENT_HASH and config.loss.weight(label.name):
            digests = (frames.digest(f"{label.name}_hash") for frames in (dataset.train, dataset.valid))
            inputs[f"{label.name} fingerprint"] = "-".join(digests)
    return inputs


def _of_conditions(dataset: Dataset) -> str:
    return f"{dataset.train.conditions_fingerprint}-{dataset.valid.conditions_fingerprint}"


def provenance(config: Config, dataset: Dataset) -> dict[str, Any]:
    """For the model file. Nothing about the layout, the folder or the time: the same training gives the same file."""
    by_element = frames_by_element(dataset.train)
    return {
        "mlip": mlip.__version__,
        "torch": str(torch.__version__),
        "seed": config.seed,
        "precision": config.precision,
        "optimizer": dataclasses.asdict(config.optimizer),
        "loss": dataclasses.asdict(config.loss),
        "init_from": config.init_from and {"model": config.init_from, "finetune": config.finetune},
        "data": dataclasses.asdict(config.data) | {"cache_dir": None},
        "replay": dataset.replay and dataclasses.asdict(dataset.replay.config) | {"cache_dir": None},
        "keys": dataset.keys,
        "findings": [finding.to_json() for finding in dataset.findings],
        "frames": {name: len(frames) for name, frames in dataset.named().items()},
        "frames_by_element": {chemical_symbols[number]: count for number, count in by_element.items()},
        "frames_by_head": {name: len(dataset.train.of_head(n)) for n, name in enumerate(dataset.conditions.heads)},
        "fingerprints": {name: frames.fingerprint for name, frames in dataset.named().items()},
    }
