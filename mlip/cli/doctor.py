"""`mlip doctor` checks that a machine is fit to train, under the job's own launcher and overrides."""

import argparse
import contextlib
import importlib.metadata
import logging
import os
import platform
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from mlip.cli.train import compose_jobs
from mlip.core.errors import TrainingError, UserError, first_line, is_explained
from mlip.core.version import __version__
from mlip.system.launcher import detect_launch
from mlip.system.log import show_messages
from mlip.workflows.doctor.report import CheckResult, Report

# A record is meant to be posted, so it holds only variables that bear on devices and networks, and no others.
_VARIABLES = r"(NCCL|TORCH_NCCL|GLOO|FI_CXI)_\w+|(CUDA|HIP|ROCR)_VISIBLE_DEVICES|OMP_NUM_THREADS|MASTER_(ADDR|PORT)"


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        "mlip doctor",
        usage="mlip doctor [--json] [--datadir PATH] [key=value ...]",
        description="Say in under a minute whether a training job would work here. Exits 0 if so, and 1 if not.",
        epilog="Start it as you would start mlip train: with the same launcher, and the same overrides.",
        allow_abbrev=False,
    )
    parser.add_argument("--json", action="store_true", help="print one record, to attach to a bug report")
    parser.add_argument("--datadir", metavar="PATH", help="try the first few of these frames (default: shipped ones)")
    options, words = parser.parse_known_args(arguments)
    with _own_stdout() as stream:
        report = Report(stream if _is_first_rank() else None, options.json, _about(arguments))
        try:
            with _reporting_a_hang(report):
                _examine(words, options.datadir, report)
        except BrokenPipeError:
            raise
        except Exception as error:
            report.add(failure := _failure(error))
            report.finish()
            raise TrainingError(failure.message) from error
        report.finish()
    if report.failed:
        raise TrainingError("; ".join(f"{check}: {report.results[check].message}" for check in report.failed))


def _examine(words: Sequence[str], datadir: str | None, report: Report) -> None:
    report.check = "launcher"
    launch = detect_launch(os.environ)
    show_messages(always=True)
    report.check = "settings"
    if len(jobs := compose_jobs(words, datadir)) != 1:
        raise UserError("the doctor checks one job; give it overrides only, with one value for each key")
    from mlip.workflows.doctor.examination import examine  # torch takes seconds to import

    examine(jobs[0], launch, report)


def _failure(error: Exception) -> CheckResult:
    if is_explained(error):
        return CheckResult("failed", str(error))
    trace = "".join(traceback.format_exception(error))
    print(trace, file=sys.stderr)
    message = f"{type(error).__name__}: {first_line(error)}; report this with the output of --json"
    return CheckResult("failed", message, {"traceback": trace})


def _is_first_rank() -> bool:
    try:
        return detect_launch(os.environ).rank == 0
    except UserError:  # then each process says so
        return True


def _about(arguments: Sequence[str]) -> dict[str, Any]:
    return {
        "mlip": __version__,
        "torch": importlib.metadata.version("torch"),
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "arguments": list(arguments),
        "environment": {name: os.environ[name] for name in sorted(os.environ) if re.fullmatch(_VARIABLES, name)},
    }


@contextlib.contextmanager
def _own_stdout() -> Iterator[TextIO]:
    """Yield stdout for the report alone. Whatever else is printed, also by NCCL's own code, goes to stderr."""
    sys.stdout.flush()
    with open(os.dup(1), "w", errors="backslashreplace") as stream:
        os.dup2(2, 1)
        is_replaced = sys.stdout is not sys.__stdout__  # by a program that calls `main` and reads what it prints
        own = sys.stdout if is_replaced else stream
        try:
            with contextlib.redirect_stdout(sys.stderr):
                yield own
        finally:
            os.dup2(stream.fileno(), 1)


@contextlib.contextmanager
def _reporting_a_hang(report: Report) -> Iterator[None]:
    """Finish the report if the heartbeat's thread ends the job, as it does while this one hangs in a collective."""

    class LastWords(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            report.add(CheckResult("failed", record.getMessage()))
            report.finish()

    heartbeat, handler = logging.getLogger("mlip.parallel.heartbeat"), LastWords(logging.ERROR)
    heartbeat.addHandler(handler)
    try:
        yield
    finally:
        heartbeat.removeHandler(handler)
