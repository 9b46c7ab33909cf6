"""Judge a model's uncertainty, by the errors that it expected beside those that it made."""

import math
from collections.abc import Sequence

import numpy as np

from mlip.core.findings import Finding, Level
from mlip.evaluation.plots import COLORS, Chart
from mlip.models.file.model_file import ModelFile
from mlip.scoring.metrics import FEWEST_RANKED, UNCERTAIN
from mlip.scoring.scores import Scores

MOST_FACTOR = 2.0  # the expected force error and the true one agree if they are within this factor
MOST_POINTS = 3000  # the most points of a set in a chart


def uncertainty_charts(scores: Sequence[Scores]) -> list[Chart]:
    """Return a chart for the forces and one for the energy, where there are labels. A point is a frame."""
    charts = []
    for place, label in enumerate(UNCERTAIN):
        pairs = {one.name: one.expected[:, place] for one in scores}
        series = {name: 1000 * rows[np.isfinite(rows).all(1)] for name, rows in pairs.items()}
        series = {name: rows for name, rows in series.items() if len(rows)}
        if len(series) > len(COLORS):
            series = {f"all {len(series)} sets": np.concatenate(list(series.values()))}
        if series:
            thinned = {name: rows[:: math.ceil(len(rows) / MOST_POINTS)] for name, rows in series.items()}
            x_label, y_label = (f"{kind} error (m{label.metric_unit})" for kind in ("expected", "true"))
            title = f"{label.noun.capitalize()} uncertainty, by frame"
            charts.append(Chart(title, x_label, y_label, thinned, "parity"))
    return charts


def uncertainty_findings(models: Sequence[ModelFile], scores: Sequence[Scores]) -> list[Finding]:
    """Return a note on the set with the poorest uncertainty. It is only a note, since the forces are no worse."""
    if any(model.uncertainty is None for model in models):
        return [Finding(Level.NOTE, "The model holds no uncertainty; mlip calibrate adds one.")]
    figures = {one.name: one.metrics() for one in scores if len(one.frames) >= FEWEST_RANKED}
    ratios = {name: ratio for name, found in figures.items() if (ratio := found.get("forces_uncertainty_ratio"))}
    if not ratios:
        return []
    name = max(ratios, key=lambda name: abs(math.log(ratios[name])))
    text = f"On {name} the model expects {ratios[name]:.2f} times its true force error"
    if (spearman := figures[name].get("forces_uncertainty_spearman")) is not None:
        text += f", and ranks the frames with a Spearman coefficient of {spearman:.2f}"
    is_off = not 1 / MOST_FACTOR <= ratios[name] <= MOST_FACTOR
    return [Finding(Level.NOTE, f"{text}.{' Allow for that in the limit of a watch.' if is_off else ''}")]
