"""Evaluate a model or a committee on sets of frames, and write the results."""

import json
import logging
import math
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mlip.atomic import write_atomically
from mlip.errors import UserError
from mlip.evaluation.checks import run_checks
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
    calculator: MLIPCalculator, sets: Sets, output: Path | None, world: World, max_atoms: int, checks: bool = False
) -> Evaluation:
    """All ranks call this, and rank 0 writes into the folder `output`, if there is one."""
    models = calculator.committee.files
    partial = output / ".predictions.xyz.partial" if output and world.is_main else None

    def conclude(scores: Sequence[Scores]) -> Evaluation:
        tables = error_tables(scores)
        if output and partial:
            (output / "ranking.csv").unlink(missing_ok=True)  # its indices would point into another predictions.xyz
            partial.replace(output / "predictions.xyz")
        if len(models) > 1:
            table, ranking = disagreement(scores)
            tables.insert(1, table)
            if output:
                write_atomically(output / "ranking.csv", ranking)
        for table in tables:
            log.info("%s", table)
        unchecked = Finding(Level.NOTE, "To test dimer curves and dynamics too, run mlip evaluate with --checks.")
        findings, charts = run_checks(calculator, scores) if checks else ([unchecked], [])
        findings = sorted([*judge_errors(models, scores), *findings], key=lambda finding: -finding.level)
        verdict = headline(findings, checks)
        listed = [(finding.level.name.lower(), printable(finding.text)) for finding in findings]
        log.info("Verdict: %s\n%s", verdict.text, "\n".join(f"  {level:8} {text}" for level, text in listed))
        errors = {one.name: one.metrics() for one in scores}
        if output:
            write_atomically(output / "report.html", render_report(verdict, findings, tables, charts, scores, models))
            # Last, since it marks a run as finished. JSON has no NaN.
            finite = {name: {k: v if math.isfinite(v) else None for k, v in of.items()} for name, of in errors.items()}
            write_atomically(output / "metrics.json", json.dumps(finite, indent=1) + "\n")
            log.info("Report: %s", output / "report.html")
        return Evaluation(errors, verdict.text, verdict.level.name.lower(), listed)

    try:
        with open(partial or os.devnull, "w", encoding="utf-8") as file:
            scores = score_sets(calculator.committee, sets, world, max_atoms, file.write if output else None)
        return world.on_main(lambda: conclude(scores))
    finally:
        if partial:
            partial.unlink(missing_ok=True)


def prepare_output(output: Path, data: str) -> None:
    try:
        if (output / "train.log").exists() or (output / "checkpoints").is_dir():
            raise UserError(
                f"{output} is a run's folder, with results of its own; use --output {output / 'evaluation'}"
            )
        if data and output.resolve() == Path(data).resolve():
            raise UserError(f"predictions in {output} would be read as data; use --output {output / 'evaluation'}")
        output.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=output).close()
    except OSError as error:
        raise UserError(f"cannot write in {output} ({error.strerror}); choose another --output") from error
