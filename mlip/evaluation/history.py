"""Read a run's metrics.csv, which a spreadsheet may have saved since."""

import csv
from pathlib import Path


def read_history(path: Path) -> tuple[list[dict[str, float]], bool]:
    """Return the rows without their empty cells, and whether every row of the file could be read."""
    text = path.read_text("utf-8-sig", "replace")
    lines = [line for line in text.splitlines() if line.strip(' \t,;"')]
    # Where the decimal mark is a comma, spreadsheets part the cells with semicolons.
    delimiter = max(",;\t", key="".join(lines[:1]).count)
    if lines[1:] and not text.endswith("\n") and lines[-1].count(delimiter) < lines[0].count(delimiter):
        lines.pop()  # half written when the job was killed
    rows = []
    for line in lines[1:]:
        try:
            names, cells = csv.reader([lines[0], line], delimiter=delimiter)
            pairs = zip(names + [""] * len(cells), cells, strict=False)
            row = {name.strip(): float(cell.replace(",", ".")) for name, cell in pairs if cell.strip()}
        except (ValueError, csv.Error):
            continue
        if "step" in row:
            rows.append(row)
    return rows, len(rows) == len(lines[1:])
