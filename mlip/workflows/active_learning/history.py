"""Show the course of a loop: as a table, as rounds.csv and rounds.png, and on one page with the final checks."""

import io
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from ase import Atoms, units

from mlip.core.quantities import FORCES
from mlip.core.text import Table, as_csv, printable
from mlip.evaluation.plots import COLORS, Chart
from mlip.evaluation.properties.shapes import has_vacuum
from mlip.evaluation.report.page import Topic
from mlip.system.owned_folder import OwnedFolder
from mlip.workflows.active_learning.folder import Round, read_json
from mlip.workflows.active_learning.labelling.checks import Comparison
from mlip.workflows.teaching.structures import KIND, TEMPERATURE, UNCERTAINTY

_ERRORS = {"forces_rmse": ("force RMSE", "meV/Å"), "energy_per_atom_rmse": ("energy RMSE", "meV/atom")}
_OF_A_ROUND = ("selected", "missing", "expected_force_error", "true_force_error", "force_rmse", "energy_rmse")
_CAPTION = (
    "A round's new frames test the model that chose them, before it is trained on them. They are the frames of which "
    "it was least sure, so its error on a typical frame is lower."
)


@dataclass(frozen=True)
class RoundSummary:
    """This says what a round added to the data, and how the model that selected it did there, in eV and Å."""

    selected: int = 0
    missing: int = 0  # of those: failed, or not back in time
    taken: list[list[int]] = field(default_factory=list)  # the round and index of each of `Round.labels`
    expected_force_error: float | None = None  # the mean length over the atoms, as the next is
    true_force_error: float | None = None
    force_rmse: float | None = None
    energy_rmse: float | None = None  # per atom
    force_rmse_by_kind: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, finished: Round) -> "RoundSummary":
        return cls(**read_json(finished.summary)) if finished.number else cls()

    @property
    def keys(self) -> list[tuple[int, int]]:
        return [(number, index) for number, index in self.taken]

    def tested(self, test: Comparison) -> "RoundSummary":
        """Return the summary with the errors. Frames that were only rattled, and not selected, are too easy a test."""
        expected = np.array([atoms.info.get(UNCERTAINTY, np.nan) for atoms in test.frames])
        if not (is_test := np.isfinite(test.force_errors + expected)).any():
            return self

        def rms(errors: np.ndarray, among: np.ndarray) -> float:
            return float(np.sqrt(np.average(np.square(errors[among]), weights=test.sizes[among])))

        lengths = [np.linalg.norm(one, axis=1) for one in itertools.compress(test.differences(FORCES), is_test)]
        kinds = np.array(list(map(_kind, test.frames)))
        return replace(
            self,
            expected_force_error=float(np.average(expected[is_test], weights=test.sizes[is_test])),
            true_force_error=float(np.concatenate(lengths).mean()),
            force_rmse=rms(test.force_errors, is_test),
            energy_rmse=rms(test.energy_gaps, is_test),
            force_rmse_by_kind={kind: rms(test.force_errors, is_test & (kinds == kind)) for kind in kinds[is_test]},
        )


class History:
    def __init__(self, rounds: Sequence[Round], tolerance: float) -> None:
        self.rounds, self.numbers, self.tolerance = rounds, [one.number for one in rounds], tolerance
        self.summaries = [RoundSummary.of(one) for one in rounds]
        self.metrics = [read_json(one.run.results) for one in rounds]
        self.sets = list(self.metrics[-1])

    def errors(self, name: str, metric: str) -> list[float | None]:
        return [of_round.get(name, {}).get(metric) for of_round in self.metrics]

    def column(self, name: str) -> list[Any]:
        return [getattr(one, name) for one in self.summaries]

    def table(self) -> Table:
        counts = {
            "round": self.numbers,
            "new labels": map(len, self.column("taken")),
            "missing": self.column("missing"),
        }
        columns = {(title, ""): list(map(str, values)) for title, values in counts.items()}
        errors = {("force RMSE on them", "meV/Å"): self.column("force_rmse")}
        for name in self.sets[:2]:  # a terminal has room for no more
            errors |= {(f"{printable(name)} {what}", unit): self.errors(name, k) for k, (what, unit) in _ERRORS.items()}
        columns |= {title: [_shown(value) for value in values] for title, values in errors.items()}
        return Table("Rounds", list(columns), [list(row) for row in zip(*columns.values(), strict=True)], 0)

    def topics(self) -> list[Topic]:
        """Return the sections of the loop's page: the errors by round and by kind of frame, and what is covered."""
        by_kind: dict[str, list[Atoms]] = {}
        for atoms in (atoms for one in self.rounds if one.number for atoms in one.labels()):
            by_kind.setdefault(_kind(atoms), []).append(atoms)
        errors = {kind: [one.get(kind) for one in self.column("force_rmse_by_kind")] for kind in sorted(by_kind)}
        charts = [
            self._chart("Force RMSE", "meV/Å", self._force_errors()),
            self._chart("Force RMSE on the new frames, by kind", "meV/Å", errors),
            self._chart("Energy RMSE on the new frames", "meV/atom", {"": self.column("energy_rmse")}),
        ]
        rows, conditions = [], {kind: np.array(list(map(_conditions, by_kind[kind]))) for kind in errors}
        for kind, of_rounds in errors.items():
            formulas = {atoms.get_chemical_formula(empirical=True) for atoms in by_kind[kind]}
            spans = map(_span, ([len(atoms) for atoms in by_kind[kind]], *conditions[kind].T))
            last = next(filter(None, reversed(of_rounds)), None)
            rows.append([kind, str(len(by_kind[kind])), str(len(formulas)), *spans, _shown(last)])
        names = ("kind", "labels", "compositions", "atoms", "temperature", "pressure", "last force RMSE")
        table = Table("New labels", list(zip(names, ("", "", "", "", "K", "GPa", "meV/Å"), strict=True)), rows)
        covered = Chart("Labelled bulk cells, from dynamics", "temperature (K)", "pressure (GPa)", conditions, "dots")
        has_points = any(np.isfinite(points).all(axis=1).any() for points in conditions.values())
        return [
            Topic("Errors", tables=[self.table()], charts=charts if by_kind else [], caption=_CAPTION),
            Topic("What is covered", tables=[table], charts=[covered] if has_points else []),
        ]

    def write(self, folder: OwnedFolder) -> None:
        folder.write(folder.path / "rounds.csv", self._csv())
        folder.write(folder.path / "rounds.png", self._png())

    def _force_errors(self) -> dict[str, list[Any]]:
        series = {"new frames": self.column("force_rmse"), "tolerance": [self.tolerance or None] * len(self.rounds)}
        return series | {printable(name): self.errors(name, "forces_rmse") for name in self.sets[: len(COLORS) - 2]}

    def _chart(self, title: str, unit: str, series: dict[str, list[Any]]) -> Chart:
        points = {name: np.stack([self.numbers, 1000 * np.array(one, float)], 1) for name, one in series.items()}
        return Chart(title, "round", unit, points, "log", x_ticks=[(number, str(number)) for number in self._ticks()])

    def _ticks(self) -> list[int]:
        return self.numbers[:: len(self.numbers) // 11 + 1]

    def _csv(self) -> str:
        columns: dict[str, Sequence[Any]] = {"round": self.numbers, "new_labels": list(map(len, self.column("taken")))}
        columns |= {name: self.column(name) for name in _OF_A_ROUND}
        # The set's name comes last, so that no spreadsheet takes a user's text for a formula.
        columns |= {f"{key}_{printable(name)}": self.errors(name, key) for name in self.sets for key in _ERRORS}
        return as_csv([columns, *zip(*columns.values(), strict=True)])

    def _png(self) -> bytes:
        import matplotlib.style  # slow to import
        from matplotlib.figure import Figure

        with matplotlib.style.context(["default", {"font.size": 9, "text.parse_math": False}]):
            figure = Figure(figsize=(5, 3.4), dpi=140, layout="constrained")
            axes = figure.add_subplot(xlabel="round", ylabel="force RMSE (meV/Å)", xticks=self._ticks())
            for (name, values), color in zip(self._force_errors().items(), COLORS, strict=False):
                style = "--" if name == "tolerance" else "o-"
                axes.plot(self.numbers, 1000 * np.array(values, float), style, color=color, markersize=4, label=name)
            axes.set_ylim(bottom=0)
            axes.legend(frameon=False)
            figure.savefig(png := io.BytesIO(), format="png")
        return png.getvalue()


def _kind(atoms: Atoms) -> str:
    return atoms.info.get(KIND, "bulk")


def _conditions(atoms: Atoms) -> tuple[float, float]:
    """Return the temperature of the frame's dynamics, and the pressure of a bulk cell in GPa, or NaN."""
    stress = None if has_vacuum(atoms).any() else atoms.calc.results.get("stress")
    return atoms.info.get(TEMPERATURE, math.nan), math.nan if stress is None else -stress[:3].mean() / units.GPa


def _span(values: Any) -> str:
    known = [round(value) for value in values if math.isfinite(value)]
    return " to ".join(map(str, sorted({min(known), max(known)}))) if known else ""


def _shown(error: float | None) -> str:
    return "" if error is None else f"{1000 * error:.1f}"
