"""Write files so that they survive a kill or a full disk, and check later that they have."""

import contextlib
import errno
import functools
import os
import zlib
from collections.abc import Iterator
from pathlib import Path


def write_atomically(path: Path, content: bytes | str) -> None:
    """Leave all of `content` in `path`, or, if this fails, what it held before."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with naming(path):
            write_to_disk(partial, content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_to_disk(path: Path, content: bytes | str) -> None:
    """Write a file, and wait until the disk has it."""
    with path.open("wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Name `path` in the errors of this block, since a failed write does not say to which file."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise


def chunks(path: Path) -> Iterator[bytes]:
    with open(path, "rb") as file:
        while chunk := file.read(1 << 18):
            yield chunk


def checksum(path: Path) -> int:
    return functools.reduce(lambda crc, chunk: zlib.crc32(chunk, crc), chunks(path), 0)


def hint_for_writing(error: OSError) -> str:
    return "raise the limit on a file's size (ulimit -f)" if error.errno == errno.EFBIG else "make room"
