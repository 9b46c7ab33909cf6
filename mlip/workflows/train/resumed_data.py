"""The data of a run that resumes: as it began, or else a refusal that says why it cannot be."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlip.audit.summary import conventions_followed
from mlip.config.schema import Config, dotted
from mlip.core.conditions import Conditions
from mlip.core.errors import UserError
from mlip.core.quantities import LABELS
from mlip.core.text import counted, first_few
from mlip.data.again import survey_again
from mlip.data.cache.identity import READING_KEYS, cache_root
from mlip.data.cache.store import IN_CONTENT_HASH, VERSION
from mlip.data.dataset import Dataset
from mlip.training.checkpoints import checkpoint_folders
from mlip.training.records import Record
from mlip.workflows.train.run_folder import RunFolder

# With another value of one of these, other frames are the user's doing.
_CHOOSING = [*READING_KEYS, "valid_fraction", "test_fraction", "split_seed", "group_by", "train_size"]
_CHOOSING += ["drop_outliers", "mask_fixed_atoms", "config_type_weights", "head_weights", "accept"]


def data_inputs(config: Config, dataset: Dataset) -> dict[str, Any]:
    """Return what tells the run's own frames from any others, under the keys that checkpoints hold."""
    inputs = {
        "training frames": len(dataset.train),
        "validation frames": len(dataset.valid),
        "data fingerprint": dataset.fingerprint,
        "fingerprint of heads, charges and spins": dataset.conditions_fingerprint,
    }
    for label in LABELS:
        if label.name not in IN_CONTENT_HASH and config.loss.weight(label.name):
            digests = (frames.digest(f"{label.name}_hash") for frames in (dataset.train, dataset.valid))
            inputs[f"{label.name} fingerprint"] = "-".join(digests)
    return inputs


def resumed_data(record: Record, config: Config, patience: float, known: Conditions) -> Dataset:
    """Data that is not the run's is returned all the same where the user changed it, for `check_resume` to refuse."""
    before, now = record.whole_settings(), json.loads(json.dumps(dotted(config)))
    keeps_keys = all(before.get(f"data.{key}", now[f"data.{key}"]) == now[f"data.{key}"] for key in _CHOOSING)
    may_read_otherwise = record.cache_version < VERSION and keeps_keys

    def is_same(dataset: Dataset) -> bool:
        is_allowed = may_read_otherwise or dataset.frames.store.version == VERSION
        return is_allowed and not _changed_inputs(record, config, dataset)

    try:
        dataset = survey_again(config.data, config.model.cutoff, is_same, patience, known)
    except UserError as error:
        if may_read_otherwise and Path(config.data.path).exists():
            raise _refusal(config, [f"reading stops at {error}"]) from error
        raise
    if may_read_otherwise and not is_same(dataset):
        raise _refusal(config, list(_changes(record, config, dataset)))
    return dataset


def _refusal(config: Config, changes: list[str]) -> UserError:
    folder = RunFolder(Path(str(config.run_dir)).expanduser())
    newest = checkpoint_folders(folder.checkpoints)[0]
    listed = "".join(f"\n  {change}" for change in changes)
    return UserError(
        f"{folder.path} holds a different run, begun by an earlier release. Its files have changed or now read "
        f"differently, and {cache_root(config.data)} has no old cache of them:{listed}\n"
        f"If that cache is elsewhere, set data.cache_dir. Or carry on in a new run_dir with init_from={newest}"
    )


def _changed_inputs(record: Record, config: Config, dataset: Dataset) -> list[str]:
    inputs = data_inputs(config, dataset).items()
    return [f"{key}: was {old}, now {now}" for key, now in inputs if (old := record.inputs.get(key, now)) != now]


def _changes(record: Record, config: Config, dataset: Dataset) -> Iterator[str]:
    yield from _changed_inputs(record, config, dataset)
    names = dataset.frames.store.names
    with contextlib.suppress(OSError, ValueError, AttributeError, KeyError):  # the run needs no split.json
        split = json.loads(Path(str(config.run_dir), "split.json").expanduser().read_bytes())
        sets = [*split.pop("tests").values(), *(part for part in split.values() if isinstance(part, dict))]
        began_with = {name for part in sets for name in part}
        if added := sorted(set(names) - began_with):
            yield f"now read too: {first_few(added, 5)}"
        if lost := sorted(began_with - set(names)):
            yield f"no longer read: {first_few(lost, 5)}"
    for source in [source for source in dataset.frames.store.manifest["sources"] if source["unused"]][:5]:
        for reason, count in source["unused"].items():
            yield f"{counted(count, 'step')} of {source['name']} left out: {reason}"
    if outputs := [source.name for source in dataset.sources if source.format.has_own_units]:
        yield f"which energy goes with which positions, and which steps count, may differ in {first_few(outputs, 5)}"
    yield from conventions_followed(dataset.frames)
    if len(boxed := dataset.isolated.select(dataset.isolated.column("volume") > 0)):
        yield f"an atom alone in a box, as in {boxed.origin(0)}, now sets a reference energy"
