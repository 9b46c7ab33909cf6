"""Save files in other ways, and damage them, as may happen on their way to mlip."""

import bz2
import codecs
import gzip
import lzma

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from mlip.core.errors import UserError
from mlip.readers.discovery.files import find_sources
from mlip.readers.raw import RawFrame
from tests.data.samples import config

WAYS = {
    "Windows line endings": lambda name, data: (name, data.replace(b"\n", b"\r\n")),
    "old Mac line endings": lambda name, data: (name, data.replace(b"\n", b"\r")),
    "byte-order mark": lambda name, data: (name, codecs.BOM_UTF8 + data),
    "UTF-16": lambda name, data: (name, data.decode().encode("utf-16")),
    "blank lines around": lambda name, data: (name, b"\n \n" + data + b"\n\n"),
    "blank lines within": lambda name, data: (name, data.replace(b"\n", b"\n\n")),
    "trailing spaces": lambda name, data: (name, data.replace(b"\n", b"  \n")),
    "name in other case": lambda name, data: (name.swapcase(), data),
    "gzip": lambda name, data: (f"{name}.gz", gzip.compress(data)),
    "bzip2": lambda name, data: (f"{name}.bz2", bz2.compress(data)),
    "xz": lambda name, data: (f"{name}.xz", lzma.compress(data)),
}
JUNK = [b"", b"x", b"***", b"\0" * 20, b"\xff\xfe", b"NaN", b"<", b"srun: error: task 3: Killed"]


def write_files(folder, files):
    """Write `files`, which are texts or bytes by name, and return the folder."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def steps(path, **keys):
    """Return all that the readers yield for a file or folder, with no cache. `keys` are `data.*` settings."""
    data = config(path, keys)
    return [step for source in find_sources(str(path))[0] for step in source.read(data)]


def raw_frames(path, **keys):
    return [step for step in steps(path, **keys) if isinstance(step, RawFrame) and not step.unconverged]


def agrees(frame, original):
    """Return whether all that `frame` has is as in `original`. It may lack a label."""
    pairs = [(getattr(frame, name), getattr(original, name)) for name in ("numbers", "positions", "cell", "pbc")]
    known = original.info | original.arrays
    pairs += [(value, known.get(key)) for key, value in (frame.info | frame.arrays).items()]
    return frame.units == original.units and all(_is_close(np.asarray(a), np.asarray(b)) for a, b in pairs)


def _is_close(first, second):
    if first.dtype.kind == second.dtype.kind == "f" and first.shape == second.shape:
        return np.allclose(first, second, rtol=0, atol=1e-4, equal_nan=True)
    return np.array_equal(first, second)


def _is_finite(frame):
    values = map(np.asarray, [frame.positions, frame.cell, *frame.info.values(), *frame.arrays.values()])
    return all(np.isfinite(value).all() for value in values if value.dtype.kind == "f")


def check_ways_of_saving(folder, files, but=(), **keys):
    """Check that each of the `WAYS` gives the frames of the clean files."""
    clean = raw_frames(write_files(folder / "clean", files), **keys)
    assert clean
    for way in WAYS.keys() - set(but):
        saved = dict(WAYS[way](name, text.encode()) for name, text in files.items())
        frames = raw_frames(write_files(folder / way, saved), **keys)
        assert len(frames) == len(clean), way
        assert all(agrees(one, other) and agrees(other, one) for one, other in zip(frames, clean, strict=True)), way


@st.composite
def _damaged(draw, data):
    """Cut at any byte, or with lines lost, repeated or put in, or a word spoilt. No reader can see a changed digit."""
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    kind, lines = random.choice(["cut", "lost", "repeated", "put in", "word"]), data.splitlines(keepends=True)
    place, junk = random.integers(len(lines)), JUNK[random.integers(len(JUNK))]
    if kind == "cut":
        return data[: random.integers(len(data))]
    if kind == "lost":
        del lines[place]
    elif kind == "word" and (words := lines[place].split()):
        lines[place] = lines[place].replace(words[random.integers(len(words))], junk or b"?", 1)
    else:
        lines.insert(place, lines[place] if kind == "repeated" else junk + b"\n")
    return b"".join(lines)


def check_damage(folder, files, examples=100, **keys):
    """Check that with one file damaged, the frames that are read are right, or the reader worded the error."""
    clean = raw_frames(write_files(folder, files), **keys)
    assert clean

    @settings(max_examples=examples, derandomize=True, database=None, deadline=5000)
    @given(st.one_of(st.tuples(st.just(name), _damaged(text.encode())) for name, text in files.items()))
    def check(damaged):
        try:
            frames = raw_frames(write_files(folder, files | dict([damaged])), **keys)
        except UserError as error:
            assert "cannot be read as" not in str(error), "an exception escaped from the parser"
            return
        for frame in filter(_is_finite, frames):  # the others are refused when they are cached
            assert any(agrees(frame, original) for original in clean)

    check()
