"""Lay the errors by element out as the periodic table. The terminal prints it, and the report colours it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from ase.data import chemical_symbols

from mlip.audit.summary import FEW_FRAMES
from mlip.core.periodic_table import F_ELECTRONS, GROUPS, place_of
from mlip.core.quantities import LABELS, Quantity
from mlip.core.text import printable
from mlip.evaluation.breakdown.elements import FEW_ATOMS, Coverage
from mlip.scoring.metrics import METRICS
from mlip.scoring.scores import Scores

MOST_SETS = 3  # more sets than this share one table
_SIGNS = {
    "!": f"in fewer than {FEW_FRAMES} training frames",
    "*": f"fewer than {FEW_ATOMS} atoms evaluated",
    "-": "none evaluated",
}


def place(element: int) -> tuple[int, int]:
    """Return an element's row and column, from 1. La to Yb and Ac to No have rows 8 and 9, below the table."""
    period, group, f_count = place_of(element)
    return (period, group) if f_count in (None, F_ELECTRONS) else (period + 2, 3 + (f_count or 0))


@dataclass(frozen=True)
class Cell:
    symbol: str
    row: int
    column: int
    is_known: bool  # the model knows the element
    atoms: int  # how many had a label
    mae: float  # in thousandths of the label's unit; NaN with no atoms
    marks: str

    @property
    def value(self) -> str:
        """Return the error in four characters at most."""
        if not self.atoms:
            return "-" if self.is_known else ""
        if self.mae < 9999.5:
            return f"{self.mae:.1f}" if self.mae < 99.95 else f"{self.mae:.0f}"
        return f"{self.mae / 1000:.0f}k" if self.mae < 999_500 else "nan" if math.isnan(self.mae) else ">1M"


@dataclass(frozen=True)
class PeriodicTable:
    title: str
    cells: list[Cell]  # one for every element in the rows where the model knows any

    @property
    def key(self) -> list[str]:
        """Return the meaning of each sign that the table uses."""
        used = {sign for cell in self.cells for sign in (*cell.marks, cell.value)}
        return [f"{sign} {meaning}" for sign, meaning in _SIGNS.items() if sign in used]

    def __str__(self) -> str:
        lines = [printable(self.title)]
        for row in sorted({cell.row for cell in self.cells}):
            names, values = [""] * GROUPS, [""] * GROUPS
            for cell in self.cells:
                if cell.row == row and cell.is_known:
                    names[cell.column - 1], values[cell.column - 1] = cell.symbol + cell.marks, cell.value
            lines += ["  " + "".join(f"{text:5}" for text in texts).rstrip() for texts in (names, values)]
        return "\n".join([*lines, "  " + "; ".join(self.key)]).rstrip()


def periodic_tables(scores: Sequence[Scores], coverage: Coverage) -> list[PeriodicTable]:
    """Return a table for each set and each per-atom label."""
    sums = {one.name: one.element_sums for one in scores if one.element_sums.any()}
    if len(sums) > MOST_SETS:
        sums = {f"all {len(sums)} sets": np.sum(list(sums.values()), 0)}
    tables = []
    for name, of_set in sums.items():
        for label in LABELS:
            if (of_label := of_set[:, METRICS.index(label.metric)]).any():
                title = f"Errors by element: {label.noun} MAE on {name}, m{label.metric_unit}"
                tables.append(PeriodicTable(title, _cells(label, of_label, coverage)))
    return tables


def _cells(label: Quantity, sums: np.ndarray, coverage: Coverage) -> list[Cell]:
    """Return the cells for one label. `sums` is `[atomic numbers, 3]`: the count, and the sums of |e| and e²."""
    cells = []
    for element in range(1, len(chemical_symbols)):
        count, absolute, _ = sums[element].tolist()
        atoms, mae = math.ceil(count / label.size), 1000 * absolute / count if count else math.nan
        marks = ("!" if element in coverage.rarely_trained else "") + ("*" if 0 < atoms < FEW_ATOMS else "")
        cells.append(Cell(chemical_symbols[element], *place(element), element in coverage.known, atoms, mae, marks))
    rows = {cell.row for cell in cells if cell.is_known}
    return [cell for cell in cells if cell.row in rows]
