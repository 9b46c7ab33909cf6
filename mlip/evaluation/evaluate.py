"""Evaluate a model or a committee on sets of frames, and write the results."""

import contextlib
import json
import logging
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlip.atomic import naming, write_atomically
from mlip.evaluation.checks import run_checks
from mlip.evaluation.output import draft_in, publish
from mlip.evaluation.report import render_report
from mlip.evaluation.scores import Scores, Sets, score_sets
from mlip.evaluation.tables import disagreement, error_tables
from mlip.evaluation.verdict import Finding, Level, headline, judge_errors
from mlip.interfaces.calculator import MLIPCalculator
from mlip.parallel.world import World
from mlip.text import printable

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    errors: dict[str, dict[str, float]]  # by set, with the keys of metrics.json; in eV and Å
    verdict: str
    level: str  # "pass", "caution" or "fail"
    findings: list[tuple[str, str]]  # level and text, the worst first; a level may also be "note"


def evaluate(
    calculator: MLIPCalculator,
    sets: Sets,
    output: Path | None,
    world: World,
    max_atoms: int,
    checks: bool = False,
    confirm: Callable[[], None] = lambda: None,
) -> Evaluation:
    """All ranks call this, and rank 0 writes into the folder `output`, if there is one.

    `confirm` raises if that folder is no longer the caller's.
    """
    with contextlib.ExitStack() as stack:
        draft = file = None
        if output and world.is_main:
            draft = stack.enter_context(draft_in(output))
            confirm()
            stack.enter_context(naming(output / "predictions.xyz"))
            file = stack.enter_context((draft / "predictions.xyz").open("w", encoding="utf-8"))
        write = file.write if file else (lambda text: None) if output else None  # every rank formats its own frames
        scores = score_sets(calculator.committee, sets, world, max_atoms, write)
        if file:
            file.flush()
            os.fsync(file.fileno())
        return world.on_main(lambda: _conclude(calculator, scores, checks, draft))


def _conclude(calculator: MLIPCalculator, scores: Sequence[Scores], checks: bool, draft: Path | None) -> Evaluation:
    models, tables, files = calculator.committee.files, error_tables(scores), dict[str, str | bytes]()
    if len(models) > 1:
        table, files["ranking.csv"] = disagreement(scores)
        tables.insert(1, table)
    for table in tables:
        log.info("%s", table)
    unchecked = Finding(Level.NOTE, "To test dimer curves and dynamics too, run mlip evaluate with --checks.")
    findings, charts = run_checks(calculator, scores) if checks else ([unchecked], [])
    findings = sorted([*judge_errors(models, scores), *findings], key=lambda finding: -finding.level)
    verdict = headline(findings, checks)
    listed = [(finding.level.name.lower(), printable(finding.text)) for finding in findings]
    log.info("Verdict: %s\n%s", verdict.text, "\n".join(f"  {level:8} {text}" for level, text in listed))
    errors = {one.name: one.metrics() for one in scores}
    if draft:
        files["report.html"] = render_report(verdict, findings, tables, charts, scores, models)
        finite = {name: {k: v if math.isfinite(v) else None for k, v in of.items()} for name, of in errors.items()}
        files["metrics.json"] = json.dumps(finite, indent=1) + "\n"  # JSON has no NaN
        for name, text in files.items():
            write_atomically(draft / name, text)
        publish(draft)
        log.info("Report: %s", draft.parent / "report.html")
    return Evaluation(errors, verdict.text, verdict.level.name.lower(), listed)
