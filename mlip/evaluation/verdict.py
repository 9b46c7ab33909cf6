"""From errors to words. The limits are rules of thumb, listed in docs/evaluation.md."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass

from mlip.data.statistics import forces_rms
from mlip.evaluation.scores import Scores
from mlip.evaluation.tables import milli
from mlip.models.file import ModelFile
from mlip.quantities import ENERGY, FORCES, LABELS, Quantity

FORCE_LIMITS = (0.15, 0.3)  # RMSE over the RMS of the reference forces: caution, failure
QUIET_FORCES = 0.2  # eV/Å: relaxed structures have no forces to compare an error with, so this is the least RMS used
FEW_STEPS = 100


class Level(enum.IntEnum):
    NOTE = 0
    PASS = 1
    INCOMPLETE = 2  # a check found nothing wrong, but did not finish
    CAUTION = 3
    FAIL = 4


@dataclass(frozen=True)
class Finding:
    level: Level
    text: str


def grade(value: float, limits: tuple[float, float] | None) -> Level:
    """NaN fails."""
    limits = limits or (math.inf, math.inf)
    return Level.PASS if value <= limits[0] else Level.CAUTION if value <= limits[1] else Level.FAIL


def cut_short(finding: Finding, how_far: str) -> Finding:
    """Of a check that did not finish. A fault that it had found by then stands, but it cannot pass."""
    return Finding(max(finding.level, Level.INCOMPLETE), f"{finding.text} The check is incomplete: {how_far}.")


def headline(findings: Sequence[Finding], checked: bool) -> Finding:
    level = max(finding.level for finding in findings)
    if level == Level.FAIL:
        return Finding(level, "Do not trust this model")
    if any(finding.level == Level.INCOMPLETE for finding in findings):
        opening = "Use this model with caution" if level == Level.CAUTION else "Accurate on these frames"
        return Finding(level, f"{opening}; the physical checks are incomplete")
    if level == Level.CAUTION:
        return Finding(level, "Use this model with caution")
    if checked:
        return Finding(level, "Accurate on these frames, and it passed the physical checks")
    return Finding(level, "Accurate on these frames; not yet checked in dynamics")


def judge_errors(models: Sequence[ModelFile], scores: Sequence[Scores]) -> list[Finding]:
    """For each quantity, the set on which it is worst."""
    findings = []
    special = {FORCES: _forces, ENERGY: _energy}
    for label in dict.fromkeys([*special, *(label for label in LABELS if label.limits)]):
        judge = special.get(label, _by_limits)
        if judged := [judge(label, one) for one in scores if f"{label.metric}_rmse" in one.metrics()]:
            findings.append(max(judged, key=lambda pair: (pair[1].level, pair[0]))[1])
    labelled = [one.name for one in scores if one.sums.any()]
    if not labelled:
        findings.append(Finding(Level.CAUTION, "No frame has labels, so the model's accuracy was not measured."))
    elif all(name.startswith("train") for name in labelled):
        findings.append(Finding(Level.CAUTION, "Only training frames were evaluated; expect larger errors elsewhere."))
    elif {name.partition("/")[0] for name in labelled} == {"valid"}:
        findings.append(Finding(Level.NOTE, "These are validation frames, not a test set: they chose the model."))
    if broken := sum(int((~one.finite).sum()) for one in scores):
        first = next(one.frames.origin(int(one.finite.argmin())) for one in scores if not one.finite.all())
        findings.append(Finding(Level.FAIL, f"The prediction is not finite on {broken:,} frame(s), such as {first}."))
    steps = [model.provenance.get("step") for model in models if not model.provenance.get("init_from")]
    if (least := min((step for step in steps if isinstance(step, int)), default=FEW_STEPS)) < FEW_STEPS:
        findings.append(Finding(Level.CAUTION, f"The model was trained for only {least} step(s); train for longer."))
    return findings


def _forces(label: Quantity, scores: Scores) -> tuple[float, Finding]:
    rms, error = forces_rms(scores.frames.select(scores.frames.weights > 0)) or 0.0, scores.metrics()["forces_rmse"]
    ratio = error / max(rms, QUIET_FORCES)
    scale = f"{ratio:.1%} of the reference forces' RMS" if rms > QUIET_FORCES else "where the forces are near zero"
    return ratio, Finding(grade(ratio, FORCE_LIMITS), f"Force RMSE on {scores.name} is {milli(error)} meV/Å, {scale}.")


def _energy(label: Quantity, scores: Scores) -> tuple[float, Finding]:
    frames, (error, finding) = scores.frames, _by_limits(label, scores)
    errors = ((scores.energy - frames.column("energy")) / frames.sizes)[frames.has("energy") & (frames.weights > 0)]
    is_constant = len(errors) > 1 and errors.std() < error / 3 and grade(errors.std(), label.limits) < Level.FAIL
    if finding.level > Level.PASS and is_constant:  # which does not change dynamics
        cause = f"Most of it is a constant {milli(errors.mean())} meV/atom: other DFT settings, or too few steps?"
        return error, Finding(Level.CAUTION, f"{finding.text} {cause}")
    return error, finding


def _by_limits(label: Quantity, scores: Scores) -> tuple[float, Finding]:
    error, noun = scores.metrics()[f"{label.metric}_rmse"], label.noun[0].upper() + label.noun[1:]
    text = f"{noun} RMSE on {scores.name} is {milli(error)} m{label.metric_unit}."
    return error, Finding(grade(error, label.limits), text)
