"""Start a loop: refuse what can be refused, claim the folder, and copy the user's frames into it."""

import dataclasses
import hashlib
import json
import logging
import os
import re
from pathlib import Path
from typing import Any

from mlip.config.learning import LearnConfig
from mlip.config.overrides import Request
from mlip.config.schema import DataConfig, build_section, dotted
from mlip.core.conditions import DEFAULT_HEAD
from mlip.core.errors import Stopped, UserError
from mlip.core.text import first_few
from mlip.data.dataset import Dataset
from mlip.readers.conventions import DEFAULTS
from mlip.system.launcher import detect_launch
from mlip.system.log import log_file
from mlip.workflows.active_learning.folder import LoopFolder
from mlip.workflows.active_learning.gathering import Gathering
from mlip.workflows.active_learning.labelling import Labeller
from mlip.workflows.active_learning.loop import LearningLoop, Selector
from mlip.workflows.active_learning.selection import select
from mlip.workflows.teaching.calculators import make_calculator
from mlip.workflows.train.data import load_training_data
from mlip.workflows.train.run_folder import claimed
from mlip.workflows.train.settings import checked_settings

log = logging.getLogger(__name__)

_OF_THE_JOB = ("run_dir", "data.path", "data.cache_dir", "trainer.device", "parallel.")


def run_learning(request: Request, learn: LearnConfig, selector: Selector = select) -> None:
    """Begin or resume the loop of a request, which must have a `run_dir` and a `data.path`."""
    folder = LoopFolder(Path(request.values["run_dir"]).expanduser())
    if folder.path.resolve().is_relative_to(Path(request.values["data.path"]).resolve()):
        raise UserError(f"run_dir={folder.path} is inside --datadir, where its frames would be read as yours; move it")
    record = folder.read_record()
    defaults = record["defaults"] if record else {"data.group_by": DataConfig.group_by}
    as_begun, of_results = _apart_from_results(_with_defaults(request, defaults))
    try:
        with log_file() as start_log:
            settings = checked_settings(as_begun.with_values({"run_dir": None}), detect_launch(os.environ))
            build_section("data", dotted({"data": of_results}))  # refuses a wrong value
            calculator = make_calculator(learn, "learn") if learn.calculator else None
            dataset = load_training_data(settings, None).dataset
            head, identity = _labelled_head(dataset), _calculator_identity(learn)
            labeller = Labeller(calculator, dataset.train.labels, folder, identity) if learn.calculator else None
            with claimed(folder, "at work"):
                _begin_or_resume(folder, dataset, _recorded_settings(request, learn), defaults)
                start_log(folder.path / "learn.log")
                device = settings.config.trainer.device
                gathering = Gathering(folder, learn, dataset, head, labeller, device, of_results)
                LearningLoop(folder, as_begun, learn, gathering, selector).run()
    except Stopped as stop:  # a round's training would name its own folder
        raise Stopped(f"{str(stop).partition(';')[0]}; the same command carries on") from None


def _with_defaults(request: Request, defaults: dict[str, Any]) -> Request:
    """Return the request over the defaults that the loop began with, so that its frames are read and split as then."""
    accepted = [*defaults.get("data.accept", ()), *(request.values.get("data.accept") or ())]
    values = defaults | dict(request.values) | ({"data.accept": list(dict.fromkeys(accepted))} if accepted else {})
    return request.with_values(values)


def _apart_from_results(request: Request) -> tuple[Request, dict[str, Any]]:
    """Return the request without the units and signs of returned results, and those, as `{KEY: {round-N: VALUE}}`."""
    values, of_results = dict(request.values), dict[str, Any]()
    for key in DEFAULTS:
        if isinstance(setting := values.get(f"data.{key}"), dict):
            rounds = [match for scope in setting if (match := re.fullmatch(r"(round-[\d*]+)(/.*)?", scope))]
            # The user's own folders may be named like rounds.
            scopes = {one[0]: setting[one[0]] for one in rounds if not any(Path(values["data.path"]).glob(one[1]))}
            values[f"data.{key}"] = {scope: value for scope, value in setting.items() if scope not in scopes} or None
            of_results |= {key: scopes} if scopes else {}
    return dataclasses.replace(request, values=values), of_results


def _calculator_identity(learn: LearnConfig) -> str:
    described = json.dumps([learn.calculator, learn.calculator_options], sort_keys=True)
    return hashlib.sha256(described.encode()).hexdigest()[:8]


def _labelled_head(dataset: Dataset) -> str:
    """Return the head of the new labels. They name none, so they get that of all such frames."""
    heads = dataset.train.head_names()
    if len(heads) > 1 and dataset.config.head not in heads:
        raise UserError(
            f"the training frames have the heads {first_few(heads, 20)}; "
            "name the one that new labels belong to with data.head=NAME"
        )
    return heads[0] if len(heads) == 1 else dataset.config.head or DEFAULT_HEAD


def _begin_or_resume(folder: LoopFolder, dataset: Dataset, settings: dict[str, Any], defaults: dict[str, Any]) -> None:
    record, fingerprint = folder.read_record(), _fingerprint(dataset)
    if record and folder.data.exists():
        if record["data"] != fingerprint:
            raise UserError(
                f"{folder.path} is a loop that began with other frames: --datadir, its files or the data.* keys have "
                f"changed. Undo that, or choose a new run_dir; the labels so far are in {folder.data}"
            )
        before = record["settings"]
        if changed := [key for key in sorted(before.keys() | settings.keys()) if before.get(key) != settings.get(key)]:
            changes = (f"{key}: was {before.get(key, 'unset')}, now {settings.get(key, 'unset')}" for key in changed)
            log.warning("the loop carries on with other settings (%s)", "; ".join(changes))
    folder.write_record(fingerprint, settings, defaults)
    if not folder.data.exists():
        folder.copy_data(dataset)


def _fingerprint(dataset: Dataset) -> str:
    sets = [*dataset.named().values(), dataset.isolated]
    digests = "".join(frames.fingerprint + frames.conditions_fingerprint for frames in sets if len(frames))
    digests += str(dataset.config.lone_atom_energies or "")
    return hashlib.sha256(digests.encode()).hexdigest()[:16]


def _recorded_settings(request: Request, learn: LearnConfig) -> dict[str, Any]:
    """Return the settings whose changes are pointed out, without a calculator's options, which may hold a password."""
    own = {f"learn.{name}": value for name, value in dataclasses.asdict(learn).items() if value is not None}
    del own["learn.rounds"], own["learn.calculator_options"]
    said = {key: value for key, value in request.values.items() if not key.startswith(_OF_THE_JOB)}
    return json.loads(json.dumps(said | own))
