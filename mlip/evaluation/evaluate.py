"""Evaluate a model or a committee on sets of frames, and write the results."""

import contextlib
import json
import logging
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mlip.atomic import naming, write_atomically
from mlip.evaluation.checks import Checks, run_checks
from mlip.evaluation.elements import Coverage
from mlip.evaluation.output import draft_in, publish
from mlip.evaluation.periodic import periodic_tables
from mlip.evaluation.report import render_report
from mlip.evaluation.scores import Scores, Sets, by_head, score_sets
from mlip.evaluation.tables import disagreement, element_table, error_tables, narrowed, with_heads
from mlip.evaluation.verdict import Finding, Level, headline, judge_errors
from mlip.interfaces.calculator import MLIPCalculator
from mlip.parallel.world import World
from mlip.text import printable

log = logging.getLogger(__name__)

_UNCHECKED = Checks(
    {}, [Finding(Level.NOTE, "To test dimer curves and dynamics too, run mlip evaluate with --checks.")], []
)


@dataclass(frozen=True)
class Evaluation:
    errors: dict[str, dict[str, float]]  # by set, with the keys of metrics.json; in eV and Å
    verdict: str
    level: str  # "pass", "caution" or "fail"
    findings: list[tuple[str, str]]  # level and text, the worst first; a level may also be "incomplete" or "note"
    checks: dict[str, str] = field(default_factory=dict)  # the level of each physical check that was run


def evaluate(
    calculator: MLIPCalculator,
    sets: Sets,
    output: Path | None,
    world: World,
    max_atoms: int,
    checks: bool = False,
    confirm: Callable[[], None] = lambda: None,
    check_seconds: float | None = None,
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
        return world.on_main(lambda: _conclude(calculator, scores, checks, check_seconds, draft))


def _conclude(
    calculator: MLIPCalculator, scores: Sequence[Scores], checks: bool, check_seconds: float | None, draft: Path | None
) -> Evaluation:
    models, tables, files = calculator.committee.files, error_tables(scores), dict[str, str | bytes]()
    coverage = Coverage.of(calculator.committee.elements, models, scores)
    if len(models) > 1:
        table, files["ranking.csv"] = disagreement(scores)
        tables.insert(1, table)
    periodic = periodic_tables(scores, coverage) if coverage.has_many_elements else []
    if not periodic and (by_element := element_table(scores)).rows:
        tables.append(by_element)
    for shown in (*map(narrowed, tables), *periodic):
        log.info("%s", shown)

    checked = run_checks(calculator, scores, check_seconds) if checks else _UNCHECKED
    scarce = [Finding(Level.NOTE, sentence) for sentence in coverage.sentences()]
    findings = [*judge_errors(models, by_head(scores)), *checked.findings.values(), *scarce, *checked.remarks]
    findings.sort(key=lambda finding: -finding.level)
    verdict = headline(findings, checks)
    listed = [(finding.level.name.lower(), printable(finding.text)) for finding in findings]
    log.info("Verdict: %s\n%s", verdict.text, _aligned(listed))

    errors = {one.name: one.metrics() for one in with_heads(scores)}
    outcomes = {name: finding.level.name.lower() for name, finding in checked.findings.items()}
    if draft:
        files["report.html"] = render_report(verdict, findings, tables, periodic, checked.charts, scores, models)
        files["metrics.json"] = _as_json(errors, outcomes)
        for name, text in files.items():
            write_atomically(draft / name, text)
        publish(draft)
        log.info("Report: %s", draft.parent / "report.html")
    # Scripts know three levels, and one that stops at "caution" must not let an unfinished check through.
    level = Level.CAUTION if verdict.level == Level.INCOMPLETE else verdict.level
    return Evaluation(errors, verdict.text, level.name.lower(), listed, outcomes)


def _aligned(findings: Sequence[tuple[str, str]]) -> str:
    width = max(8, *(len(level) + 1 for level, _ in findings))
    return "\n".join(f"  {level:{width}} {text}" for level, text in findings)


def _as_json(errors: dict[str, dict[str, float]], outcomes: dict[str, str]) -> str:
    sets: dict[str, dict[str, object]] = {}
    for name, of_set in errors.items():
        sets[name] = {key: value if math.isfinite(value) else None for key, value in of_set.items()}  # JSON has no NaN
        if outcomes:  # in each set, because readers take every key at the top for a set's name
            sets[name]["checks"] = outcomes
    return json.dumps(sets, indent=1) + "\n"
