"""Decode the bytes of a file to text."""

import functools
import io
from typing import IO, Any, TextIO

import webencodings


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
