"""Format tables, counts and lists of names for the terminal and the report."""

import csv
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ase.data import chemical_symbols

FEW_ELEMENTS = 10  # up to this many are listed one by one; more get ranges and a periodic table


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[tuple[str, str]]  # each column's name and unit; empty for a table without a heading
    rows: list[list[str]]
    text_columns: int = 1  # how many columns on the left hold text; the others hold numbers

    def __str__(self) -> str:
        head = [line for line in zip(*self.columns, strict=True) if any(line)]
        rows = [*head, *([printable(cell) for cell in row] for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        formats = [f"{{:{'<' if n < self.text_columns else '>'}{width}}}" for n, width in enumerate(widths)]
        return "\n".join([self.title, *(("  " + "  ".join(formats).format(*row)).rstrip() for row in rows)])


def as_csv(rows: Iterable[Iterable[object]]) -> str:
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
    return text.getvalue()


def printable(text: str) -> str:
    """Return text from a data file with a question mark for each control character or undecodable byte."""
    return text if text.isprintable() else "".join(letter if letter.isprintable() else "?" for letter in text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def first_few(names: Sequence[str], shown: int) -> str:
    rest = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return printable(", ".join(name[:100] for name in names[:shown])) + rest


def symbols(elements: Iterable[int]) -> str:
    """List the elements' symbols. In a long list, consecutive elements are joined into ranges: `H–Bi, Ac–Pu`."""
    elements = list(elements)
    if len(elements) <= FEW_ELEMENTS:
        return ", ".join(chemical_symbols[element] for element in elements)
    runs: list[list[str]] = []
    for element in sorted(elements):
        if element - 1 not in elements:
            runs.append([])
        runs[-1].append(chemical_symbols[element])
    return ", ".join(f"{run[0]}–{run[-1]}" if len(run) > 3 else ", ".join(run) for run in runs)
