"""A streaming reader of extended XYZ.

ASE's reader stops in silence at a blank line, wants clean UTF-8, and indexes a whole file before the first frame.
"""

import codecs
import functools
import io
import json
import os
import re
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from ase.data import atomic_numbers, chemical_symbols

from mlip.data.neighbors import MAX_ATOMS
from mlip.data.readers.compression import compression, open_bytes
from mlip.data.readers.labels import is_label_key
from mlip.data.readers.raw import RawFrame
from mlip.errors import UserError

MAX_LINE = 1_000_000  # characters

_QUOTED = r""""(?:[^"\\]|\\.)*"|'[^']*'(?!\S)"""
_PAIR = re.compile(
    rf"""({_QUOTED}|[^\s=]+)(?:\s*=(?:\s*(?=["'\[{{])|\s+(?![^\s=]+\s*=))?"""
    rf"""({_QUOTED}|\{{[^}}]*\}}|\[(?:[^\[\]]|\[[^\[\]]*\])*\]|\S*))?"""
)
_FRAME_START = re.compile(rb"\n([ \t]*\d+[ \t\r]*\n[^\n]*=)")
_FLAGS = {"t": True, "true": True, "f": False, "false": False}
_NUMBERS = {symbol.lower(): number for symbol, number in atomic_numbers.items() if number} | {"d": 1, "t": 1}
_NUMBERS |= {str(number): number for number in range(1, len(chemical_symbols))}
_SPECIES, _POSITIONS = ("species", "symbols", "element", "z", "numbers"), ("pos", "positions", "position")


def _decode_as_latin_1(error: Any) -> tuple[str, int]:
    return error.object[error.start : error.end].decode("latin-1"), error.end


codecs.register_error("mlip-latin-1", _decode_as_latin_1)


def read_xyz(path: str, start: int = 0, stop: int | None = None) -> Iterator[RawFrame]:
    """The frames of a file, or of a byte range that `frame_boundaries` gave."""
    with _open_text(path, start, stop) as file:
        while line := file.readline(MAX_LINE):
            if not (count := line.strip(" \t\n\x1a\ufeff\xa0")):
                continue
            if not count.isdecimal():
                raise UserError(
                    f"expected the number of atoms but found {count[:60]!r}; check the atom count of the frame before"
                    if len(line) < MAX_LINE
                    else f"a line is beyond the limit of {MAX_LINE:,} characters"
                )
            if len(count) > 18 or not 0 < int(count) <= MAX_ATOMS:
                raise UserError(f"the header claims {count[:20]} atoms; the limit is 1 to {MAX_ATOMS:,} in a frame")
            lines: list[str] = []
            for _ in range(int(count) + 1):
                if not (line := file.readline(MAX_LINE)):
                    raise UserError(
                        f"the frame ends after {max(len(lines) - 1, 0)} of its {count} atoms; "
                        "correct its atom count or remove the truncated frame"
                    )
                if len(line) == MAX_LINE:
                    raise UserError(f"a line is beyond the limit of {MAX_LINE:,} characters")
                lines.append(line)
            yield _parse_frame(lines)


def frame_boundaries(path: str, section_bytes: int) -> list[int]:
    """Byte offsets at which frames start, about `section_bytes` apart; none if the file can only be read as a whole."""
    boundaries: list[int] = []
    if not compression(path):
        with open(path, "rb") as file:
            for offset in range(section_bytes, os.path.getsize(path), section_bytes):
                file.seek(offset)
                if match := _FRAME_START.search(file.read(min(section_bytes, 1 << 20))):
                    boundaries.append(offset + match.start(1))
    return boundaries


def _open_text(path: str, start: int, stop: int | None) -> IO[str]:
    with open_bytes(path) as file:
        wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    stream = open_bytes(path)
    stream.seek(start)
    if stop is not None:
        with stream:
            section = stream.read(stop - start)
        stream = io.BytesIO(section)
    return io.TextIOWrapper(stream, encoding="utf-16" if wide else "utf-8", errors="mlip-latin-1")


def _parse_frame(lines: list[str]) -> RawFrame:
    info = parse_comment(lines[0])
    special = {key.lower(): info.pop(key) for key in list(info) if key.lower() in ("lattice", "pbc", "properties")}
    layout, width = _parse_properties(str(special.get("properties", "species:S:1:pos:R:3")))

    rows = [line.split() for line in lines[1:]]
    if set(map(len, rows)) != {width}:
        atom = next(index for index, row in enumerate(rows) if len(row) != width)
        raise UserError(
            f"the line of atom {atom} has {len(rows[atom])} columns, not {width}: {lines[atom + 1].strip()[:80]!r}; "
            f"check the atom count ({len(rows)}), that the frame is whole, and that Properties= names every column"
        )
    if not lines[-1].endswith("\n"):
        _check_last_number(rows)

    columns = list(zip(*rows, strict=True))
    arrays = {name: _parse_reals(name, columns[span]) for name, (kind, span) in layout.items() if kind == "R"}
    positions = arrays.pop("pos")
    symbols = columns[layout["species"][1].start]
    try:
        numbers = np.array([_NUMBERS[symbol.lower()] for symbol in symbols])
    except KeyError:
        atom = next(index for index, symbol in enumerate(symbols) if symbol.lower() not in _NUMBERS)
        raise UserError(f"atom {atom} is {symbols[atom][:20]!r}, which is not a chemical element") from None

    cell = special.get("lattice", np.zeros(9))
    if not isinstance(cell, np.ndarray) or cell.size != 9:
        raise UserError('Lattice must be nine numbers in quotes: Lattice="ax ay az bx by bz cx cy cz"')
    pbc = np.asarray(special.get("pbc", cell.any()))
    if pbc.dtype.kind not in "bif" or pbc.size not in (1, 3):
        raise UserError('pbc must be three flags in quotes, such as pbc="T T F"')
    return RawFrame(numbers, positions, cell.reshape(3, 3).astype(float), np.ones(3, bool) & (pbc != 0), info, arrays)


def parse_comment(line: str) -> dict[str, Any]:
    """The `key=value` pairs of a comment line as numbers, flags, arrays or text. Words with no value are dropped."""
    texts: dict[str, str] = {}
    open_key = ""  # one whose unquoted value can go on, as in pbc=T T F
    for match in _PAIR.finditer(line):
        key, text = match[1].strip("\"'"), match[2]
        if text is None:
            if (
                open_key
                and len(texts[open_key]) < 400
                and not isinstance(_parse_value(f"{texts[open_key]} {key}"), str)
            ):
                texts[open_key] += f" {key}"
            else:
                open_key = ""
            continue
        if texts.setdefault(key, text) != text:
            raise UserError(f"the key {key} is given twice, as {texts[key][:40]} and {text[:40]}; keep one")
        if text[:1] == '"' and (len(text) == 1 or text[-1] != '"'):
            raise UserError(f"the quote after {key}= is never closed")
        open_key = key if key.lower() in ("pbc", "lattice") or is_label_key(key) else ""
    return {key: _parse_value(text) for key, text in texts.items()}


@functools.lru_cache(maxsize=32)  # Properties, pbc and often Lattice repeat; nothing may change the arrays
def _parse_value(text: str) -> Any:
    if text[:1] in ('"', "'") and text[-1] == text[0]:
        text = re.sub(r"\\(.)", r"\1", text[1:-1]) if "\\" in text else text[1:-1]
    if text.startswith("_JSON "):
        try:
            return np.array(json.loads(text[6:]), float)
        except (ValueError, TypeError):
            return text
    words = (re.sub(r"[\[\]{},]", " ", text) if "," in text or text[:1] in "[{" else text).split()
    try:
        values: list[Any] = [_number(word) for word in words]
    except ValueError:
        values = [_FLAGS.get(word.lower()) for word in words]
    if not values or None in values:
        return text
    if len(values) > 1:
        return np.array(values)
    return int(words[0]) if words[0].lstrip("+-").isdecimal() and len(words[0]) < 19 else values[0]


def _number(word: str) -> float:
    if "_" in word:  # Python alone reads 1_000 as a number
        raise ValueError(word)
    try:
        return float(word)
    except ValueError:  # Fortran's exponent, or a typeset minus
        return float(word.lower().replace("d", "e").replace("−", "-"))


def _parse_reals(name: str, columns: list[tuple[str, ...]]) -> np.ndarray:
    try:
        return np.array(columns, float).T.copy()
    except ValueError:
        values = np.empty((len(columns[0]), len(columns)))
    for (atom, column), _ in np.ndenumerate(values):
        try:
            values[atom, column] = _number(columns[column][atom])
        except ValueError:
            raise UserError(f"atom {atom} has {columns[column][atom][:30]!r} in {name}, not a number") from None
    return values


@functools.lru_cache(maxsize=64)
def _parse_properties(text: str) -> tuple[dict[str, tuple[str, slice]], int]:
    """The kind and the columns of each property, and the number of columns. Integers are read as reals."""
    if not re.fullmatch(r"([^:]+:[RISLrisl]:[1-9]\d{0,5}(:|$))+", text):
        raise UserError(f"Properties={text[:80]} is not of the form species:S:1:pos:R:3:forces:R:3")
    fields = text.rstrip(":").split(":")
    layout: dict[str, tuple[str, slice]] = {}
    width = 0
    for name, kind, count in zip(fields[::3], fields[1::3], map(int, fields[2::3]), strict=True):
        if name in layout:
            raise UserError(f"Properties names {name} twice")
        layout[name] = (kind.upper().replace("I", "R"), slice(width, width + count))
        width += count
    for spellings, kind, count in ((_SPECIES, "S", 1), (_POSITIONS, "R", 3)):
        found = [name for spelling in spellings for name in layout if name.lower() == spelling]
        span = layout.pop(found[0])[1] if found else slice(0, 0)
        if span.stop - span.start != count:
            raise UserError(f"Properties={text[:80]} lacks {spellings[0]}:{kind}:{count}")
        layout[spellings[0]] = (kind, span)
    return layout, width


def _check_last_number(rows: list[list[str]]) -> None:
    """A file cut inside its last number still parses; fixed-width output gives the cut away."""
    *others, last = (len(word.partition(".")[2]) for row in rows for word in row[-3:])
    if len(set(others)) == 1 and others[0] >= 5 and last < others[0]:
        raise UserError(
            f"the file ends in the middle of a number ({rows[-1][-1]}); "
            "remove the truncated frame, or end the line if the number is whole"
        )
