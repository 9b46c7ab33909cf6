"""Write the results for programs: verdict.json and metrics.json. docs/evaluation.md lists their keys."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from mlip.core.findings import Finding, Level
from mlip.evaluation.breakdown.config_types import TypeErrors
from mlip.evaluation.breakdown.differences import Differences
from mlip.evaluation.breakdown.slabs import Slab


def overall_level(verdict: Finding) -> str:
    """Return pass, caution or fail. An unfinished check is a caution, so that a script does not let it through."""
    return (Level.CAUTION if verdict.level == Level.INCOMPLETE else verdict.level).word


def metrics_json(errors: Mapping[str, dict[str, float]], outcomes: Mapping[str, str]) -> str:
    # The checks are in each set, because readers take every key at the top for a set's name.
    return _as_json({name: of_set | ({"checks": outcomes} if outcomes else {}) for name, of_set in errors.items()})


def verdict_json(
    verdict: Finding,
    findings: Sequence[Finding],
    checks: Mapping[str, Finding],
    types: Sequence[TypeErrors],
    differences: Sequence[Differences],
    slabs: Sequence[Slab],
) -> str:
    """Return the text of verdict.json. `mlip.evaluation.output` recognises the file by its first three keys."""
    content = {
        "verdict": verdict.text,
        "level": overall_level(verdict),
        "findings": [finding.to_json() for finding in findings],
        "checks": {name: _check(finding) for name, finding in checks.items()},
        "config_types": [
            _fields(kind, "set", "config_type", "frames") | {"level": kind.level.word} | kind.metrics for kind in types
        ],
        "energy_differences": [_group(group) for group in differences],
        "slabs": [_fields(slab, "origin", "formula", "bulk", "data", "model") for slab in slabs],
    }
    return _as_json(content)


def _check(finding: Finding) -> dict[str, Any]:
    values = {value.name: _fields(value, "unit", "model", "data", "model_as_data") for value in finding.values}
    return {"level": finding.level.word, "text": finding.text, "values": values}


def _group(group: Differences) -> dict[str, Any]:
    named = _fields(group, "set", "config_type", "formula") | group.state._asdict()
    numbers = _fields(group, "spread", "rmse", "pairs", "wrong_pairs", "missed_by")
    return named | {"frames": group.frames, "level": group.level.word} | numbers


def _fields(record: object, *names: str) -> dict[str, Any]:
    return {name: getattr(record, name) for name in names}


def _as_json(content: Any) -> str:
    """Write NaN and infinity, which JSON lacks, as null."""
    return json.dumps(json.loads(json.dumps(content), parse_constant=lambda _: None), indent=1) + "\n"
