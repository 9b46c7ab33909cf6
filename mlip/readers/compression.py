"""Open files that may be compressed."""

import bz2
import gzip
import lzma
import zlib
from pathlib import Path
from typing import IO, Any

COMPRESSIONS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError)


def open_bytes(path: str | Path) -> IO[bytes]:
    """Open a file, decompressing by its first bytes, since downloads are often unpacked under their old name."""
    return COMPRESSIONS.get(compression(path), open)(path, "rb")


def compression(path: str | Path) -> str:
    with open(path, "rb") as file:
        head = file.read(6)
    marks = {".gz": b"\x1f\x8b", ".bz2": b"BZh", ".xz": b"\xfd7zXZ"}
    return next((suffix for suffix, mark in marks.items() if head.startswith(mark)), "")
