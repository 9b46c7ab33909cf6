"""Explain running out of memory in the user's terms. Nothing here imports torch."""

import contextlib
import errno
import functools
import math
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mlip.core.errors import TrainingError

# torch's CPU allocator, C++, vesin, CUDA and its libraries raise a plain RuntimeError.
_WORDS = re.compile(
    r"(can't|cannot|could not|failed to) allocate memory|not enough memory|bad_alloc|out of memory|_ALLOC_FAILED",
    re.IGNORECASE,
)


class OutOfMemory(TrainingError, MemoryError):
    """Memory ran out. On a GPU this is also a `torch.OutOfMemoryError`, so that a host program's handler works."""

    def __reduce__(self) -> tuple[Any, ...]:
        return OutOfMemory, self.args  # for another process: the subclass for a GPU has no name to be found by


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if isinstance(error, MemoryError) or _is_of_gpu(error):
        return True
    # A TrainingError may quote another rank's message.
    return isinstance(error, RuntimeError) and not isinstance(error, TrainingError) and bool(_WORDS.search(str(error)))


@contextlib.contextmanager
def explained(describe: Callable[[], str], is_fallback: bool = False) -> Iterator[None]:
    """Raise `OutOfMemory` for a failed allocation. `describe` goes on from "ran out of memory" with place and hint.

    Of several that are nested, the outermost speaks, since it knows best what the user asked for, unless it
    `is_fallback`.
    """
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error) or (is_fallback and isinstance(error, OutOfMemory)):
            raise
        traceback.clear_frames(error.__traceback__)  # their tensors would stay allocated for as long as the error lives
        if _is_of_gpu(error):
            raise _gpu_error()(f"the GPU ran out of memory {describe()}") from error
        raise OutOfMemory(f"ran out of memory {describe()}") from error


def on_frames(
    indices: Sequence[int], sizes: Any, origin: Callable[[int], str], fewer: str, smaller: str
) -> contextlib.AbstractContextManager[None]:
    """Explain running out of memory on these frames, with the hint `smaller`, after `fewer` if they are several."""

    def describe() -> str:
        atoms = sum(int(sizes[index]) for index in indices)
        if len(indices) == 1:
            return f"on {origin(indices[0])} ({atoms:,} atoms), which cannot be cut; use a smaller frame, {smaller}"
        return f"on {len(indices):,} frames with {atoms:,} atoms in all; {fewer}, {smaller}"

    return explained(describe)


def capacity() -> float:
    """Return the most bytes that this process could hold: the machine's memory, or less under `ulimit -v`."""
    if sys.platform != "linux":
        return math.inf
    import resource

    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return physical if limit == resource.RLIM_INFINITY else min(physical, limit)


def _is_of_gpu(error: BaseException) -> bool:
    return isinstance(error, getattr(sys.modules.get("torch"), "OutOfMemoryError", ()))


@functools.cache
def _gpu_error() -> type[OutOfMemory]:
    return type("OutOfMemory", (OutOfMemory, sys.modules["torch"].OutOfMemoryError), {"__module__": __name__})
