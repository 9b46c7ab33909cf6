"""Locate the folder that holds cached data and compiled kernels."""

import os
from pathlib import Path


def cache_root(chosen: str | None = None) -> Path:
    """Return the `chosen` folder, or else `$MLIP_CACHE_DIR`, or else `mlip` in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "mlip"
    return Path(chosen or os.environ.get("MLIP_CACHE_DIR") or default).expanduser().absolute()
