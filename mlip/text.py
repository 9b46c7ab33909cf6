"""Tables and counts for the terminal and the report."""

from collections.abc import Iterable
from dataclasses import dataclass

from ase.data import chemical_symbols


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[tuple[str, str]]  # name and unit; none for a table without a head
    rows: list[list[str]]
    text_columns: int = 1  # the first ones; the others hold numbers

    def __str__(self) -> str:
        head = [line for line in zip(*self.columns, strict=True) if any(line)]
        rows = [*head, *([printable(cell) for cell in row] for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        formats = [f"{{:{'<' if n < self.text_columns else '>'}{width}}}" for n, width in enumerate(widths)]
        return "\n".join([self.title, *(("  " + "  ".join(formats).format(*row)).rstrip() for row in rows)])


def printable(text: str) -> str:
    """Text from a data file, with a question mark for each control character or undecodable byte."""
    return text if text.isprintable() else "".join(letter if letter.isprintable() else "?" for letter in text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def symbols(elements: Iterable[int]) -> str:
    return ", ".join(chemical_symbols[element] for element in elements)
