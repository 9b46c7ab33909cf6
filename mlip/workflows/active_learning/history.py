"""Show each round's errors and new labels, as a table, as rounds.csv and as rounds.png."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from mlip.core.text import Table, as_csv, printable
from mlip.evaluation.plots import COLORS
from mlip.system.owned_folder import OwnedFolder
from mlip.workflows.active_learning.folder import Round, read_json

_ERRORS = {"forces_rmse": ("force RMSE", "meV/Å"), "energy_per_atom_rmse": ("energy RMSE", "meV/atom")}


@dataclass(frozen=True)
class RoundSummary:
    """This says what a round added to the data."""

    selected: int = 0
    missing: int = 0  # of those: failed, or not back in time
    taken: list[list[int]] = field(default_factory=list)  # each label's round and index; some may be late ones
    # Means over the new frames' atoms, by the model that selected them, in eV/Å.
    expected_force_error: float | None = None
    true_force_error: float | None = None

    @classmethod
    def of(cls, finished: Round) -> "RoundSummary":
        return cls(**read_json(finished.summary)) if finished.number else cls()

    @property
    def keys(self) -> list[tuple[int, int]]:
        return [(number, index) for number, index in self.taken]


class History:
    def __init__(self, rounds: Sequence[Round]) -> None:
        self.summaries = [RoundSummary.of(one) for one in rounds]
        self.metrics = [read_json(one.run.results) for one in rounds]
        self.sets = list(self.metrics[0])

    def errors(self, name: str, metric: str) -> list[float | None]:
        return [of_round.get(name, {}).get(metric) for of_round in self.metrics]

    def table(self) -> Table:
        columns = {("round", ""): [str(number) for number in range(len(self.summaries))]}
        columns["new labels", ""] = [str(len(one.taken)) for one in self.summaries]
        columns["missing", ""] = [str(one.missing) for one in self.summaries]
        for name in self.sets[:2]:  # a terminal has room for no more
            for metric, (title, unit) in _ERRORS.items():
                values = _milli(self.errors(name, metric))
                columns[f"{printable(name)} {title}", unit] = ["" if math.isnan(v) else f"{v:.1f}" for v in values]
        return Table("Rounds", list(columns), [list(row) for row in zip(*columns.values(), strict=True)], 0)

    def write(self, folder: OwnedFolder) -> None:
        folder.write(folder.path / "rounds.csv", self._csv())
        folder.write(folder.path / "rounds.png", self._png())

    def _csv(self) -> str:
        columns: dict[str, Sequence[Any]] = {"round": range(len(self.summaries))}
        columns["new_labels"] = [len(one.taken) for one in self.summaries]
        for name in ("selected", "missing", "expected_force_error", "true_force_error"):
            columns[name] = [getattr(one, name) for one in self.summaries]
        # The set's name comes last, so that no spreadsheet takes a user's text for a formula.
        columns |= {f"{key}_{printable(name)}": self.errors(name, key) for name in self.sets for key in _ERRORS}
        return as_csv([columns, *zip(*columns.values(), strict=True)])

    def _png(self) -> bytes:
        import matplotlib.style  # slow to import
        from matplotlib.figure import Figure

        with matplotlib.style.context(["default", {"font.size": 9, "text.parse_math": False}]):
            figure = Figure(figsize=(8, 5.6), dpi=140, layout="constrained")
            panels = figure.subplots(2, 2).ravel()
            for axes, (metric, (title, unit)) in zip(panels, _ERRORS.items(), strict=False):
                series = {printable(name): self.errors(name, metric) for name in self.sets}
                _draw_lines(axes, f"The model's {title}", unit, series)
            new = {
                "true": [one.true_force_error for one in self.summaries],
                "expected": [one.expected_force_error for one in self.summaries],
            }
            _draw_lines(panels[2], "Force error on the new frames, before training", "meV/Å", new)
            self._draw_yield(panels[3])
            for axes in panels:
                axes.set(xlabel="round", xlim=(-0.5, max(len(self.summaries), 2) - 0.5))
                axes.locator_params("x", integer=True)
                axes.spines[["top", "right"]].set_visible(False)
                axes.legend(frameon=False, ncols=2, loc="upper right")
            png = io.BytesIO()
            figure.savefig(png, format="png")
        return png.getvalue()

    def _draw_yield(self, axes: Any) -> None:
        labels, missing = [len(one.taken) for one in self.summaries], [one.missing for one in self.summaries]
        axes.bar(range(len(labels)), labels, 0.6, color=COLORS[0], label="labelled")
        axes.bar(range(len(labels)), missing, 0.6, bottom=labels, color=COLORS[1], label="failed or missing")
        highest = max(1, *map(sum, zip(labels, missing, strict=True)))
        axes.set(title="Yield", ylabel="frames", ylim=(0, 1.25 * highest))
        axes.locator_params("y", integer=True)


def _draw_lines(axes: Any, title: str, unit: str, series: dict[str, list[float | None]]) -> None:
    for (name, values), color in zip(series.items(), COLORS, strict=False):
        axes.plot(_milli(values), "o-", color=color, markersize=4, label=name)
    axes.set(title=title, ylabel=unit, ylim=(0, 1.2 * axes.get_ylim()[1]))  # with room for the legend


def _milli(values: Sequence[float | None]) -> list[float]:
    return [math.nan if value is None else 1000 * value for value in values]
