"""These hashes decide which frames go where. Stopped runs depend on them, so their values must never change."""

import hashlib

import numpy as np


def digest(value: object) -> int:
    return int.from_bytes(hashlib.sha256(ascii(value).encode()).digest()[:8], "little")


def scramble(values: np.ndarray) -> np.ndarray:
    """Apply SplitMix64's finaliser. Unlike a NumPy generator's stream, it cannot change with a library's version."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
