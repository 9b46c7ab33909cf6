"""Tune glibc's allocator, from which a CPU step's tensors come.

Its settings hold for the whole process and cannot be read back, so only the commands change them unasked.
"""

import ctypes
import functools
import os
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # as in malloc.h


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    """Return the C library, or None if it is not glibc or the user has tuned its allocator."""
    tuned = any(name.startswith(("MALLOC_MMAP", "MALLOC_TRIM", "GLIBC_TUNABLES")) for name in os.environ)
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" and not tuned else None


def keep_freed_memory() -> None:
    """Keep freed memory in the process: faulting it in again from the kernel takes up to half of a step."""
    if glibc := _glibc():
        glibc.mallopt(_TRIM_THRESHOLD, -1)
        glibc.mallopt(_MMAP_MAX, 0)


def tune_allocator(is_sharded: bool) -> None:
    """Set the allocator up for training on a CPU. The weights that FSDP frees must not stay as holes in the heap."""
    if not is_sharded:
        keep_freed_memory()
    elif glibc := _glibc():
        glibc.mallopt(_MMAP_THRESHOLD, 1 << 20)
        glibc.malloc_trim(0)
