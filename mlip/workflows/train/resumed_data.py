"""Find the frames that a stopped run began with, or say why they can no longer be had."""

import contextlib
import json
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlip.audit.summary import conventions_followed
from mlip.config.schema import Config, dotted
from mlip.core.errors import UserError
from mlip.core.findings import Finding, Level
from mlip.core.quantities import LABELS
from mlip.core.text import counted, first_few
from mlip.data.cache.store import IN_CONTENT_HASH
from mlip.data.dataset import Dataset
from mlip.readers.formats import READER_VERSION
from mlip.workflows.train.record import Record
from mlip.workflows.train.run_folder import RunFolder

_OWN_FILES = "The run keeps the files that it began with; a new run would read others, as mlip inspect shows"
_NOT_CHOOSING = ("data.path", "data.cache_dir", "data.batch_size", "data.max_atoms")  # these choose no frames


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


def resumed_data(record: Record, config: Config, prepared: Callable[[Collection[str]], Dataset]) -> Dataset:
    """Return the run's dataset. `prepared` gives the dataset of the files that it is handed, or of all for none.

    If all files do not give the run's frames, those that its split.json lists are tried. Frames that differ by the
    user's doing are returned all the same, since `check_resume` names that change.
    """
    folder, split = RunFolder(str(config.run_dir)), {}
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # a run can resume without this file
        split = _ranges_by_set_and_file(json.loads((folder.path / "split.json").read_bytes()))
    may_parse_differently = record.cache_version != READER_VERSION and _keeps_settings(record, config)

    def of_listed_files() -> Dataset | None:
        with contextlib.suppress(UserError):
            if split and not _changed_inputs(record, config, own := prepared({file for _, file in split})):
                return replace(own, findings=[Finding(Level.NOTE, _OWN_FILES, name="old_files"), *own.findings])
        return None

    try:
        dataset = prepared(())
    except UserError as error:
        if own := of_listed_files():
            return own
        if may_parse_differently and Path(config.data.path).exists():
            raise _refusal(folder, [f"reading stops at {error}"]) from error
        raise
    if changes := _changed_inputs(record, config, dataset):
        if own := of_listed_files():
            return own
        if may_parse_differently:
            raise _refusal(folder, [*changes, *_causes(split, dataset)])
    return dataset


def _changed_inputs(record: Record, config: Config, dataset: Dataset) -> list[str]:
    inputs = data_inputs(config, dataset).items()
    return [f"{key}: was {old}, now {now}" for key, now in inputs if (old := record.inputs.get(key, now)) != now]


def _keeps_settings(record: Record, config: Config) -> bool:
    before, now = record.settings, json.loads(json.dumps(dotted(config)))
    choosing = [key for key in now if key.startswith("data.") and key not in _NOT_CHOOSING]
    return all(before.get(key, now[key]) == now[key] for key in choosing)


def _ranges_by_set_and_file(split: dict[str, Any]) -> dict[tuple[str, str], str]:
    sets = {f"test {name}": files for name, files in dict(split["tests"]).items()} | split | {"tests": None}
    return {(name, file): files[file] for name, files in sets.items() if isinstance(files, dict) for file in files}


def _causes(split: dict[tuple[str, str], str], dataset: Dataset) -> Iterator[str]:
    """Yield what may explain why the dataset is not the one of the recorded `split`."""
    now = _ranges_by_set_and_file(dataset.split)
    if split and (moved := sorted({f"{file} ({name})" for (name, file), _ in split.items() ^ now.items()})):
        yield f"a set has other frames of {first_few(moved, 5)}"
    for source in [source for source in dataset.frames.store.manifest["sources"] if source["unused"]][:5]:
        for reason, count in source["unused"].items():
            yield f"{counted(count, 'step')} of {source['name']} left out: {reason}"
    yield from conventions_followed(dataset.frames)


def _refusal(folder: RunFolder, changes: list[str]) -> UserError:
    listed = "".join(f"\n  {change}" for change in changes)
    return UserError(
        f"{folder.path} holds a different run. Its files have changed, or this version of mlip reads them differently "
        f"from the one that began it:{listed}\nFinish it with that version, or carry on in a new run_dir with "
        f"init_from={folder.checkpoint_folders()[0]}"
    )
