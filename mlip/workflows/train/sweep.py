"""A sweep runs several jobs, one after another. All are checked first, and one that fails does not end the rest."""

import contextlib
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mlip.config.overrides import Request
from mlip.core.errors import TrainingError, UserError, is_explained
from mlip.core.quantities import LABELS
from mlip.core.text import Table
from mlip.evaluation.history import read_history
from mlip.evaluation.tables import milli
from mlip.models.file.model_file import read_model
from mlip.system.launcher import Launch
from mlip.system.signals import stop_request
from mlip.workflows.train.data import load_training_data
from mlip.workflows.train.run import record_of, run_training
from mlip.workflows.train.run_folder import RunFolder, make_run_folder
from mlip.workflows.train.settings import checked_settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Outcome:
    state: str
    folder: str
    errors: dict[str, dict[str, float]] = field(default_factory=dict)  # by set, with the keys of metrics.json
    cause: str = ""  # of a failure


def run_sweep(jobs: Sequence[Request]) -> None:
    shared = set.intersection(*(set(job.words) for job in jobs))
    names = [" ".join(word for word in job.words if word not in shared) for job in jobs]
    with stop_request().at_once(), contextlib.ExitStack() as restore:
        restore.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)  # each job will give the same warnings
        _check(jobs, names)
    outcomes = [_Outcome("not begun", job.values.get("run_dir") or "") for job in jobs]
    try:
        for number, job in enumerate(jobs):
            stop_request().raise_if_set()
            log.info("Job %d of %d: %s", number + 1, len(jobs), " ".join(job.words))
            outcomes[number] = _Outcome("stopped", outcomes[number].folder)
            outcomes[number] = _run(job)
    finally:
        log.info("%s", _table(names, outcomes))
    stop_request().raise_if_set()
    if failed := [f"job {n} ({names[n - 1]}): {one.cause}" for n, one in enumerate(outcomes, 1) if one.cause]:
        raise TrainingError(f"{len(failed)} of the {len(jobs)} jobs failed:\n  " + "\n  ".join(failed))


def _check(jobs: Sequence[Request], names: Sequence[str]) -> None:
    folders = list[Path]()
    for number, job in enumerate(jobs):
        source = job.values.get("init_from")
        try:
            if source and any(Path(source).expanduser().resolve().is_relative_to(path) for path in folders):
                # An earlier job has yet to write that model, so only what does not depend on it can be checked.
                checked_settings(job.with_values({"init_from": None, "replay": None, "finetune": "full"}), Launch())
            else:
                _check_with_data(job)
        except UserError as error:
            raise UserError(f"job {number + 1} ({names[number]}): {error}. No job was started") from error
        if run_dir := job.values.get("run_dir"):
            folders.append(Path(run_dir).expanduser().resolve())


def _check_with_data(job: Request) -> None:
    settings = checked_settings(job, Launch())
    data = load_training_data(settings, None)
    if settings.record:
        settings.record.check_resume(record_of(settings, data), data.labels, Path(job.values["run_dir"]))


def _run(job: Request) -> _Outcome:
    folder = job.values.get("run_dir")
    try:
        if not folder:  # made here, so that the table can show it for a job that fails
            folder = str(make_run_folder(None))
        run_training(job.with_values({"run_dir": folder}), None, is_command=True)
    except Exception as error:
        log.error("%s", error, exc_info=not is_explained(error))
        return _Outcome("failed", folder or "", cause=str(error) if is_explained(error) else repr(error))
    return _Outcome("done", folder, _errors(RunFolder(folder)))


def _errors(folder: RunFolder) -> dict[str, dict[str, float]]:
    """Return the best model's errors on the validation frames, by which to choose a job, and on the test frames."""
    errors = {}
    with contextlib.suppress(OSError, ValueError):
        step = read_model(folder.model).provenance["step"]  # by trainer.best_margin, not always that of the least loss
        (best,) = (row for row in read_history(folder.history)[0] if row["step"] == step)
        errors["valid"] = {name.removeprefix("valid_"): value for name, value in best.items()}
    return errors | json.loads(folder.results.read_text())


def _table(names: Sequence[str], outcomes: Sequence[_Outcome]) -> Table:
    sets = dict.fromkeys(name for outcome in outcomes for name in outcome.errors)
    columns, rows = [("job", ""), ("settings", ""), ("folder", ""), ("state", "")], []
    for number, (name, outcome) in enumerate(zip(names, outcomes, strict=True), 1):
        rows.append([str(number), name, outcome.folder, outcome.state])
    for name in sets:
        for label in LABELS:
            values = [outcome.errors.get(name, {}).get(f"{label.metric}_rmse") for outcome in outcomes]
            if any(value is not None for value in values):
                columns.append((f"{name} {label.symbol}", f"m{label.metric_unit}"))
                for row, value in zip(rows, values, strict=True):
                    row.append("-" if value is None else milli(value))
    return Table("The sweep's jobs, and the RMSE of each one's best model", columns, rows, text_columns=4)
