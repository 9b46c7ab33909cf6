"""Open a file as plain bytes or as text, whatever its compression and its encoding."""

import bz2
import functools
import gzip
import io
import lzma
import zlib
from pathlib import Path
from typing import IO, Any, TextIO

import webencodings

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


def as_text(file: IO[bytes]) -> TextIO:
    """Return the file as text: UTF-8 or what a byte-order mark says, with any line ending. Closing it closes `file`."""
    return io.TextIOWrapper(io.BufferedReader(AsUtf8(file)), encoding="utf-8")


class AsUtf8(io.RawIOBase):
    """This adapter makes a file, which parsers want, of the blocks of text that webencodings yields."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file: Any = file
        self.rest = b""

    @functools.cached_property
    def texts(self) -> Any:
        return webencodings.iter_decode(iter(lambda: self.file.read1(1 << 15), b""), "utf-8")[0]

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        encoded = self.rest or next(self.texts, "").encode()
        block, self.rest = encoded[: len(buffer)], encoded[len(buffer) :]
        buffer[: len(block)] = block
        return len(block)

    def close(self) -> None:
        self.file.close()
        super().close()
