"""Open a file as plain bytes or as text, whatever its compression and its encoding."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import IO, Any, TextIO

import webencodings

COMPRESSIONS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError)
BLOCK = 1 << 15  # bytes


def open_bytes(path: str | Path) -> IO[bytes]:
    """Open a file, decompressing by its first bytes, since downloads are often unpacked under their old name."""
    return COMPRESSIONS.get(compression(path), open)(path, "rb")


def compression(path: str | Path) -> str:
    with open(path, "rb") as file:
        head = file.read(6)
    marks = {".gz": b"\x1f\x8b", ".bz2": b"BZh", ".xz": b"\xfd7zXZ"}
    return next((suffix for suffix, mark in marks.items() if head.startswith(mark)), "")


def plain_name(path: PurePath) -> str:
    """Return the file's name without a suffix of compression."""
    return path.stem if path.suffix.lower() in COMPRESSIONS else path.name


def as_text(file: IO[bytes]) -> TextIO:
    """Return the file as text: UTF-8 or what a byte-order mark says, with any line ending. Closing it closes `file`."""
    return io.TextIOWrapper(as_file(in_utf8(file), file), encoding="utf-8")


def in_utf8(file: Any) -> Iterator[bytes]:
    """Yield the text of a binary file in blocks of UTF-8."""
    yield from map(str.encode, webencodings.iter_decode(iter(lambda: file.read1(BLOCK), b""), "utf-8")[0])


def as_file(blocks: Iterator[bytes], source: IO[bytes]) -> IO[bytes]:
    """Make a file, which parsers want, of the blocks that are made from `source`. Closing it closes `source`."""
    return io.BufferedReader(_Blocks(blocks, source))


class _Blocks(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes], source: IO[bytes]) -> None:
        self.blocks, self.source, self.rest = blocks, source, b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        unread = self.rest or next(self.blocks, b"")
        block, self.rest = unread[: len(buffer)], unread[len(buffer) :]
        buffer[: len(block)] = block
        return len(block)

    def close(self) -> None:
        self.source.close()
        super().close()
