"""`mlip train` has Hydra compose one config or a sweep of them, checks them all, and then runs each."""

import argparse
import contextlib
import dataclasses
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from mlip.config.overrides import Request, explained_errors, for_hydra, read_request, shipped
from mlip.core.errors import UserError
from mlip.system.launcher import detect_launch


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("mlip train", add_help=False, allow_abbrev=False)
    parser.add_argument("--datadir")
    parser.add_argument("--cfg")
    parser.add_argument("--package", "-p")
    options, words = parser.parse_known_args(["--cfg" if word == "-c" else word for word in arguments])
    if options.cfg == "job":  # Hydra knows no defaults, so it could not print them
        words = [word for word in words if word != "--resolve"]
    else:
        words += [f"--{flag}={getattr(options, flag)}" for flag in ("cfg", "package") if getattr(options, flag)]
    if not (jobs := compose_jobs(words, options.datadir)):
        return
    if len(jobs) > 1 and detect_launch(os.environ).size > 1:
        raise UserError("--multirun runs in one process only; on a cluster use a job array, as jobs/sweep.sbatch does")
    # torch takes seconds to import, so only once the values are good.
    from mlip.workflows.train.run import run_training
    from mlip.workflows.train.settings import resolve
    from mlip.workflows.train.sweep import run_sweep

    if options.cfg == "job":
        for job in jobs:
            settings = dataclasses.asdict(resolve(job).config)
            print(yaml.safe_dump(settings.get(options.package, settings), sort_keys=False, allow_unicode=True))
    elif len(jobs) > 1:
        run_sweep(jobs)
    else:
        run_training(jobs[0], None, is_command=True)


def compose_jobs(words: Sequence[str], datadir: str | None = None) -> list[Request]:
    """Return one job, or those of a sweep, or none where Hydra only prints, as for --help."""
    jobs, mistakes = [], []

    @hydra.main(config_path=str(shipped("conf")), config_name="config", version_base="1.3")
    def collect(composed: DictConfig) -> None:
        try:
            jobs.append(read_request(composed, HydraConfig.get(), datadir).with_path(datadir))
        except UserError as error:  # on its way through Hydra, it would get a line of Hydra's
            mistakes.append(error)

    # Hydra's parser refuses overrides that stand on both sides of a flag.
    overrides = [word for word in words if not word.startswith("-") and ("=" in word or word.startswith("~"))]
    ordered = [*map(for_hydra, overrides), *(word for word in words if word not in overrides)]
    argv, os.environ["HYDRA_FULL_ERROR"] = sys.argv, "1"  # without it, Hydra prints an error and exits
    try:
        with tempfile.TemporaryDirectory() as scratch, explained_errors(), _help_as_text():
            sys.argv = ["mlip train", f"hydra.sweep.dir='{scratch}'", *ordered]
            collect()
    finally:
        sys.argv = argv
    if mistakes:
        raise mistakes[0]
    folders = [job.values.get("run_dir") for job in jobs]
    for number, folder in enumerate(folders):
        if folder and len(set(folders)) < len(folders):
            jobs[number] = jobs[number].with_values({"run_dir": str(Path(folder) / str(number))})
    return jobs


@contextlib.contextmanager
def _help_as_text() -> Iterator[None]:
    """Turn each flag's help into text. Hydra 1.3 gives one an object, which argparse refuses from Python 3.14.

    Hydra builds its parser inside `hydra.main`, so the class is the only place to step in.
    """

    def add_argument(parser: argparse.ArgumentParser, *names: str, **options: Any) -> argparse.Action:
        if options.get("help") is not None:
            options["help"] = str(options["help"])
        return super(argparse.ArgumentParser, parser).add_argument(*names, **options)

    argparse.ArgumentParser.add_argument = add_argument  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        del argparse.ArgumentParser.add_argument  # the inherited one shows again
