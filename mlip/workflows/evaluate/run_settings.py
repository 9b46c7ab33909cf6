"""Decide which of the keys, units, signs and orders of a model's run hold for other files.

Such a file may be written as the run's were, or be a clean one. A key holds if the file has it. The rest is left to
the model's predictions.
"""

import contextlib
import itertools
import logging
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ase import Atoms

from mlip.audit.plausibility.mends import overrides_between, setting_for
from mlip.config.schema import OFF, DataConfig, build_section
from mlip.core.errors import UserError
from mlip.core.findings import stored
from mlip.core.keys import candidates
from mlip.core.quantities import FORMS
from mlip.data.reading import found_sources
from mlip.inference.states import stated
from mlip.integrations.model import Model
from mlip.models.file.model_file import ModelFile
from mlip.readers.conventions import DEFAULTS, value_for
from mlip.readers.labels import config_type_of, head_name
from mlip.readers.raw import RawFrame
from mlip.readers.sources import Source, Structures
from mlip.workflows.evaluate.readings import FileSample, judge_readings

log = logging.getLogger(__name__)

READING = ("head_by", *(f"{form}_key" for form in FORMS), *DEFAULTS)  # the settings that may carry over
LOOKED_AT = 200  # frames at the start of a file, or of a config_type in it


def fitting_config(model: ModelFile, values: Mapping[str, Any], structures: Structures | None = None) -> DataConfig:
    """Return the config of the user's `data.*` values, with those settings of the model's run that fit the frames."""
    recorded = model.recorded("data")
    false_alarms = [one.name for one in stored(model.provenance) if one.name in recorded.get("accept", ())]
    plain = build_section("data", {"data.accept": false_alarms, **values})
    unset = [name for name in READING if name in recorded and f"data.{name}" not in values]
    if (run := build_section("data", {f"data.{name}": recorded[name] for name in unset})) == DataConfig():
        return plain
    has_scopes = any(isinstance(getattr(run, name), dict) for name in DEFAULTS)
    samples = _samples(found_sources(plain, structures)[0], plain, by_type=has_scopes)
    keys = dict(_fitting_keys(model, run, plain, samples))
    config = _with_conventions(model, run, replace(plain, **keys), samples)
    if taken := [*(f"data.{name}={key}" for name, key in keys.items()), *overrides_between(plain, config)]:
        log.info("Reading the frames as the model's run did, with %s", shlex.join(taken))
    return config


def _samples(sources: Sequence[Source], config: DataConfig, by_type: bool) -> list[FileSample]:
    samples = []
    for source in sources:
        found: dict[str | None, list[RawFrame]] = defaultdict(list)
        with contextlib.suppress(UserError):  # the cache's build meets the same fault, and names its place
            for frame in itertools.islice(source.read(config), None if by_type else LOOKED_AT):
                if isinstance(frame, RawFrame):
                    frames = found[config_type_of(frame.info) if by_type else None]
                    frames += [frame] if len(frames) < LOOKED_AT else []
        samples += [FileSample(source, kind, frames) for kind, frames in found.items()]
    return samples


def _fitting_keys(
    model: ModelFile, run: DataConfig, config: DataConfig, samples: Sequence[FileSample]
) -> Iterator[tuple[str, Any]]:
    """Yield the keys that the run named and the files have, for the quantities of which the user names none."""
    frames = [(sample.source.name, frame) for sample in samples for frame in sample.frames]
    if run.head_by != DataConfig.head_by and any(head_name(frame.info, run.head_by) for _, frame in frames):
        yield "head_by", run.head_by
    for form, quantity in FORMS.items():
        if not (key := run.key(form)) or any(config.key(one.name) for one in quantity.forms):
            continue
        present: dict[str, set[str]] = defaultdict(set)
        for name, frame in frames:
            present[name].update(frame.arrays if quantity.per_atom or key in frame.arrays else frame.info)
        having = [name for name, keys in present.items() if key in keys]
        if (form, key) == ("unpaired", "spin") and any(_is_multiplicity(model, frame) for _, frame in frames):
            continue
        for name, keys in present.items() if having else ():
            if key not in keys and any(candidates(one.name, None, tuple(keys)) for one in quantity.forms):
                raise UserError(
                    f"{having[0]} has its {quantity.noun} under {key}, as the model's run had, and {name} under "
                    "another key; give these files one at a time"
                )
        if having or key == OFF:
            yield f"{form}_key", key


def _is_multiplicity(model: ModelFile, frame: RawFrame) -> bool:
    return "spin" in frame.info and stated(model, Atoms(frame.numbers, info=frame.info))[1] == frame.info["spin"]


def _with_conventions(
    file: ModelFile, run: DataConfig, config: DataConfig, samples: Sequence[FileSample]
) -> DataConfig:
    """Return the config with the run's units, signs and order for those frames that need them."""
    if not (of_run := {key: setting for key in DEFAULTS if (setting := getattr(run, key)) is not None}):
        return config
    model, settings = Model(file, "cpu"), dict[str, Any]()
    judged = [(one, judge_readings(model, one, config, of_run)) for one in samples if not one.source.format.is_output]
    is_own = bool(config.path) and Path(config.path).is_relative_to(file.recorded("data").get("path") or "-")
    for key, setting in of_run.items():
        proven = [(one.source, one.kind, found.proven[key]) for one, found in judged if key in found.proven]
        doubtful = [(one.source, one.kind) for one, found in judged if key in found.doubtful]
        # Frames that prove nothing follow the others, if those are all clean or all as the run's were.
        ways = [setting] if is_own and not proven else [None, setting]
        ways = [way for way in ways if all(value_for(key, way, one, kind) == value for one, kind, value in proven)]
        if not doubtful or len(ways) == 1:
            followers = [(*part, value_for(key, ways[0], *part)) for part in doubtful]
            settings[key] = setting_for(key, None, proven + followers)
    if open_keys := {key: setting for key, setting in of_run.items() if key not in settings}:
        name = next(one.source.name for one, found in judged if found.doubtful & open_keys.keys())
        raise UserError(
            f"the model's run did not read its files in the usual way, and its predictions do not show whether {name} "
            f"is like them. If it is not, add {' '.join(f'data.{key}=null' for key in open_keys)}. If it is, add:\n"
            f"  {shlex.join(overrides_between(config, replace(config, **open_keys)))}"
        )
    return replace(config, **settings)
