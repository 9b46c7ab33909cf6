"""The tables that the terminal and the report share, in meV."""

import csv
import io
from collections.abc import Sequence

import numpy as np
from ase.data import chemical_symbols

from mlip.evaluation.metrics import METRICS, metrics_of
from mlip.evaluation.scores import Scores
from mlip.quantities import LABELS
from mlip.text import Table, printable

LISTED = 10  # frames in a list of the worst
MAX_TYPES = 30  # values of config_type shown for a set


def milli(value: float) -> str:
    size = abs(1000 * value)
    return format(1000 * value, ".2f" if size < 10 else ".1f" if size < 1000 else ".0f" if size < 1e6 else ".2g")


def error_tables(scores: Sequence[Scores]) -> list[Table]:
    """By set; and by config_type and by element, where a set has more than one."""
    by_set = [([one.name, f"{len(one.frames):,}"], one.metrics()) for one in scores]
    by_type, by_element = [], []
    for one in scores:
        types: dict[str, list[int]] = {}
        for index in np.flatnonzero(one.sums[:, :, 0].any(1)).tolist():
            types.setdefault(one.frames.config_type(index) or "(none)", []).append(index)
        groups = sorted(types.items(), key=lambda group: (-len(group[1]), group[0]))
        if rest := [index for _, members in groups[MAX_TYPES:] for index in members]:
            groups[MAX_TYPES:] = [(f"({len(groups) - MAX_TYPES:,} others)", rest)]
        for name, members in groups if len(groups) > 1 else []:
            by_type.append(([one.name, name, f"{len(members):,}"], metrics_of(one.sums[members].sum(0))))
        elements = np.flatnonzero(one.element_sums[:, :, 0].any(1))
        for element in elements if len(elements) > 1 else []:
            counts = one.element_sums[element, :, 0]
            atoms = max(counts[METRICS.index(label.metric)] / label.size for label in LABELS)
            metrics = metrics_of(one.element_sums[element])
            by_element.append(([one.name, chemical_symbols[element], f"{atoms:,.0f}"], metrics))
    tables = [
        _error_table("Errors by set", ["set", "frames"], by_set),
        _error_table("Errors by config_type", ["set", "config_type", "frames"], by_type),
        _error_table("Errors by element", ["set", "element", "atoms"], by_element),
    ]
    return [table for table in tables if table.rows]


def _error_table(title: str, heads: list[str], rows: list[tuple[list[str], dict[str, float]]]) -> Table:
    shown = {
        f"{label.metric}_{kind}": (f"{label.noun} {kind.upper()}", f"m{label.metric_unit}")
        for label in LABELS
        for kind in ("mae", "rmse")
        if any(f"{label.metric}_{kind}" in metrics for _, metrics in rows)
    }
    cells = [[*labels, *(milli(metrics[key]) if key in metrics else "-" for key in shown)] for labels, metrics in rows]
    return Table(title, [*((head, "") for head in heads), *shown.values()], cells, len(heads) - 1)


def worst_frames(scores: Sequence[Scores]) -> list[Table]:
    tables = []
    for label in LABELS:
        ranked = _ranked(scores, [one.frame_rmse(label) for one in scores], LISTED)
        rows = [[one.frames.origin(i), one.frames.config_type(i) or "", milli(error)] for one, i, error, _ in ranked]
        measure = "RMSE" if label.per_atom or label.shape else "error"
        columns = [("frame", ""), ("config_type", ""), (measure, f"m{label.metric_unit}")]
        if rows := [row for row, (_, _, error, _) in zip(rows, ranked, strict=True) if error]:
            tables.append(Table(f"Largest {label.noun} errors", columns, rows, 2))
    return tables


def disagreement(scores: Sequence[Scores]) -> tuple[Table, str]:
    """The unlabelled frames, or all if all are labelled, by the committee's spread: the first few, and a CSV of all."""
    unlabelled = [~one.sums[:, :, 0].any(1) for one in scores]
    count = sum(int(mask.sum()) for mask in unlabelled)
    spreads = [np.where(mask | (not count), one.spread[:, 1], -1) for one, mask in zip(scores, unlabelled, strict=True)]
    text, rows = io.StringIO(), list[list[str]]()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["index", "origin", "forces_std", "energy_std"])
    for one, index, forces, place in _ranked(scores, spreads, count or None):
        origin, energy = printable(one.frames.origin(index)), one.spread[index, 0]
        writer.writerow([place, origin, f"{forces:.6g}", f"{energy:.6g}"])
        if len(rows) < LISTED:
            rows.append([origin, milli(forces), milli(energy / one.frames.sizes[index])])
    columns = [("frame", ""), ("largest force spread", "meV/Å"), ("energy spread", "meV/atom")]
    title = f"{'Unlabelled frames' if count else 'Frames'} on which the committee disagrees most"
    return Table(title, columns, rows), text.getvalue()


def _ranked(
    scores: Sequence[Scores], values: list[np.ndarray], limit: int | None
) -> list[tuple[Scores, int, float, int]]:
    """Set, index in it, value, and index over all sets; NaN first, and then from the largest value down."""
    joined, starts = np.concatenate(values), np.cumsum([0, *map(len, values)])
    order = np.argsort(-np.nan_to_num(joined, nan=np.inf), kind="stable")[:limit]
    owners = np.searchsorted(starts, order, side="right") - 1
    return [(scores[n], int(i - starts[n]), float(joined[i]), int(i)) for n, i in zip(owners, order, strict=True)]
