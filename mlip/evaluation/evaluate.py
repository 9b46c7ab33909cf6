"""Evaluate a model or a committee on sets of frames, and write the results."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from mlip.core.findings import Finding, Level, stored
from mlip.core.text import printable
from mlip.data.frames import Frames
from mlip.evaluation.breakdown.config_types import errors_by_type, judge_types
from mlip.evaluation.breakdown.differences import CAPTION, difference_table, energy_differences, judge_differences
from mlip.evaluation.breakdown.elements import Coverage
from mlip.evaluation.breakdown.periodic import periodic_tables
from mlip.evaluation.breakdown.slabs import Slab, judge_slabs, slab_table, surface_energies
from mlip.evaluation.checks.property_checks import value_table
from mlip.evaluation.checks.suite import Checks
from mlip.evaluation.grouping import read_together
from mlip.evaluation.output import draft_in, publish
from mlip.evaluation.report.page import Topic, render_report
from mlip.evaluation.report.summary import metrics_json, overall_level, verdict_json
from mlip.evaluation.tables import disagreement, element_table, error_tables, narrowed, with_heads
from mlip.evaluation.uncertainty import uncertainty_charts, uncertainty_findings
from mlip.evaluation.verdict import headline, judge_errors
from mlip.integrations.calculator import MLIPCalculator
from mlip.models.file.model_file import ModelFile
from mlip.parallel.world import World
from mlip.scoring.scores import Scores, Sets, by_head, score_sets
from mlip.system.atomic import naming, write_atomically
from mlip.system.owned_folder import OwnedFolder

log = logging.getLogger(__name__)

_UNCHECKED = Checks(
    {}, [Finding(Level.NOTE, "To test properties and dynamics too, run mlip evaluate with --checks.")], []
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
    output: Path | OwnedFolder | None,
    world: World,
    max_atoms: int,
    checks: Callable[[MLIPCalculator, Sequence[Scores], Frames], Checks] | None = None,
    of_frames: Sequence[Finding] = (),
) -> Evaluation:
    """Score the sets and judge the model. All ranks call this, and rank 0 writes into `output`, if it is given.

    `checks` runs the physical checks, as `run_checks` does. `of_frames` is what reading the sets found.
    """
    folder, owner = (output.path, output) if isinstance(output, OwnedFolder) else (output, None)

    @functools.cache
    def related() -> Frames:
        return read_together(list(sets.values()), calculator.engine.capabilities.elements)

    def predict(frames: Frames) -> np.ndarray:
        return score_sets(calculator.engine, {"slabs": frames}, world, max_atoms)[0].energy

    def check() -> Checks:
        return checks(calculator, scores, related()) if checks else _UNCHECKED

    with contextlib.ExitStack() as stack:
        draft = file = None
        if folder and world.is_main:
            draft = stack.enter_context(draft_in(folder))
            stack.enter_context(naming(folder / "predictions.xyz"))
            file = stack.enter_context((draft / "predictions.xyz").open("w", encoding="utf-8"))
        write = file.write if file else (lambda text: None) if output else None  # every rank formats its own frames
        scores = score_sets(calculator.engine, sets, world, max_atoms, write)
        if file:
            file.flush()
            os.fsync(file.fileno())
        has_cells = any(frames.column("pbc").any() for frames in sets.values())
        slabs = surface_energies(related(), predict) if has_cells else []
        return world.on_main(lambda: _conclude(calculator, scores, slabs, check, draft, owner, of_frames))


def _conclude(
    calculator: MLIPCalculator,
    scores: Sequence[Scores],
    slabs: Sequence[Slab],
    check: Callable[[], Checks],
    draft: Path | None,
    owner: OwnedFolder | None,
    of_frames: Sequence[Finding],
) -> Evaluation:
    known = calculator.engine.capabilities
    models, tables, files = known.files, error_tables(scores), dict[str, str | bytes]()
    coverage = Coverage.of(known.elements, models, scores)
    if len(models) > 1:
        table, files["ranking.csv"] = disagreement(scores)
        tables.insert(1, table)
    periodic = periodic_tables(scores, coverage) if coverage.has_many_elements else []
    if not periodic and (by_element := element_table(scores)).rows:
        tables.append(by_element)
    for shown in (*map(narrowed, tables), *periodic):
        log.info("%s", shown)

    parts, checked = by_head(scores), check()
    types = [errors_by_type(part) for part in parts]
    differences = [group for part in parts for group in energy_differences(part)]
    uncertainty = Topic("Uncertainty", uncertainty_findings(models, parts), charts=uncertainty_charts(parts))
    judged = [*judge_differences(differences), *judge_slabs(slabs)]
    ordering = Topic("Energy differences", judged, [difference_table(differences), slab_table(slabs)], caption=CAPTION)
    sections = [ordering, uncertainty, checks_section(checked)]
    of_models = (one for model in models for one in stored(model.provenance))
    of_labels = list({one.text: one for one in (*of_frames, *of_models)}.values())
    findings = [*of_labels, *judge_errors(models, parts), *judge_types(types)]
    findings += [finding for section in sections for finding in section.findings]
    findings += [*(Finding(Level.NOTE, sentence) for sentence in coverage.sentences()), *checked.remarks]
    findings = [replace(one, text=printable(one.text)) for one in sorted(findings, key=lambda one: -one.level)]
    verdict = headline(findings, checked is not _UNCHECKED)
    listed = [(finding.level.word, str(finding)) for finding in findings]
    log.info("Verdict: %s\n%s", verdict.text, _aligned(listed))

    errors = {one.name: one.metrics() for one in with_heads(scores)}
    outcomes = {name: finding.level.word for name, finding in checked.findings.items()}
    if draft:
        checks = _labels_check(models, of_labels) | dict(checked.findings)
        all_types = [kind for of_set in types for kind in of_set]
        files["report.html"] = render_report(verdict, findings, tables, periodic, sections, scores, models)
        files["verdict.json"] = verdict_json(verdict, findings, checks, all_types, differences, slabs)
        files["metrics.json"] = metrics_json(errors, outcomes)
        for name, text in files.items():
            write_atomically(draft / name, text)
        publish(draft, owner)
        log.info("Report: %s", draft.parent / "report.html")
    return Evaluation(errors, verdict.text, overall_level(verdict), listed, outcomes)


def _labels_check(models: Sequence[ModelFile], findings: Sequence[Finding]) -> dict[str, Finding]:
    """Return the worst that is known of the labels, unless a model's file is too old to hold findings."""
    doubts = [one for one in findings if one.level > Level.PASS]
    if not doubts and not all("findings" in model.provenance for model in models):
        return {}
    passed = Finding(Level.PASS, "No fault was found in the labels.")
    return {"labels": max(doubts, key=lambda one: one.level, default=passed)}


def checks_section(checked: Checks) -> Topic:
    caption = (
        "“Model” is of the relaxed structure. The data's frames are seldom relaxed, so “model as data” repeats the "
        "data's calculation with the model's predictions for the same frames: those two columns should agree."
    )
    findings, table = list(checked.findings.values()), value_table(checked.findings)
    is_repeated = any(value.model_as_data is not None for finding in findings for value in finding.values)
    return Topic("Physical checks", findings, [table], checked.charts, caption if is_repeated else "")


def _aligned(findings: Sequence[tuple[str, str]]) -> str:
    width = max(8, *(len(level) + 1 for level, _ in findings))
    return "\n".join(f"  {level:{width}} {text}" for level, text in findings)
