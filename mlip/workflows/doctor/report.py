"""Show what the doctor finds, as text for a person or as a record for a bug report."""

import dataclasses
import json
import textwrap
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TextIO

from mlip.core.text import counted

Status = Literal["ok", "skipped", "warning", "failed"]
_BY_GRAVITY: list[Status] = ["ok", "skipped", "warning", "failed"]
_WIDTH = 120


@dataclass(frozen=True)
class CheckResult:
    status: Status
    message: str  # of a warning or a failure: the cause and the hint
    facts: dict[str, Any] = field(default_factory=dict)  # for the JSON record


def gravest(of_ranks: Sequence[CheckResult], hosts: Sequence[str]) -> CheckResult:
    """Return the worst of the ranks' results. It names its rank, unless all fared alike."""
    status = max((result.status for result in of_ranks), key=_BY_GRAVITY.index)
    ranks = [rank for rank, result in enumerate(of_ranks) if result.status == status]
    first = of_ranks[ranks[0]]
    if len(ranks) == len(of_ranks):
        return first
    others = f" and {counted(len(ranks) - 1, 'more rank')}" if ranks[1:] else ""
    return dataclasses.replace(first, message=f"rank {ranks[0]} on {hosts[ranks[0]]}{others}: {first.message}")


class Report:
    """A report prints text check by check, so that a hang shows where it is, or else JSON at the end."""

    def __init__(self, stream: TextIO | None, as_json: bool, about: dict[str, Any]) -> None:
        """Begin the report. `stream` is None on all ranks but the first."""
        self.stream, self.as_json, self.about = stream, as_json, about
        self.results: dict[str, CheckResult] = {}
        self.check = "settings"  # the one under way, which an error is put down to
        self.advice = ""
        self._start, self._is_finished = time.monotonic(), False
        self._say(f"mlip {about['mlip']}, torch {about['torch']}, Python {about['python']}, {about['platform']}\n")

    @property
    def failed(self) -> list[str]:
        return [check for check, result in self.results.items() if result.status == "failed"]

    def add(self, result: CheckResult) -> None:
        """Record the result of the check under way."""
        if self._is_finished:
            return
        self.results[self.check] = result
        head = f"{'FAILED' if result.status == 'failed' else result.status:9}{self.check:12}"
        lines = [part for line in result.message.splitlines() for part in _wrapped(line, _WIDTH - len(head))]
        self._say(head + f"\n{' ' * len(head)}".join(lines))

    def finish(self) -> None:
        """Print the verdict or the JSON record. Only the first call does anything."""
        if self._is_finished:
            return
        self._is_finished, seconds = True, round(time.monotonic() - self._start, 1)
        checks = {check: dataclasses.asdict(result) for check, result in self.results.items()}
        record = {"ok": not self.failed, "seconds": seconds, **self.about, "checks": checks, "advice": self.advice}
        self._say(json.dumps(record, indent=1), is_json=True)
        warnings = sum(result.status == "warning" for result in self.results.values())
        verdict = "Fit to train" + (f", with {counted(warnings, 'warning')}" if warnings else "")
        if self.failed:
            verdict = f"Not fit to train: see {', '.join(self.failed)}"
        self._say("\n".join(["", f"{verdict} (checked in {seconds:.0f} s).", *_wrapped(self.advice, _WIDTH)]))

    def _say(self, text: str, is_json: bool = False) -> None:
        if self.stream and is_json == self.as_json:
            print(text, file=self.stream, flush=True)


def _wrapped(line: str, width: int) -> list[str]:
    """Wrap a line, and leave paths and settings whole so that they can be copied."""
    return textwrap.wrap(line, width, break_long_words=False, break_on_hyphens=False)
