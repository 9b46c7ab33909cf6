"""Identify the installed code, and locate the folder where it caches data and compiled kernels."""

import hashlib
import os
from pathlib import Path

from mlip.core.version import PACKAGE_FOLDER

# Two checkouts can have one version number. Taken on import, since a process may outlive an upgrade.
CODE_DIGEST = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(PACKAGE_FOLDER.rglob("*.py"))))).hexdigest()[:16]


def cache_root(chosen: str | None = None) -> Path:
    """Return the `chosen` folder, or else `$MLIP_CACHE_DIR`, or else `mlip` in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "mlip"
    return Path(chosen or os.environ.get("MLIP_CACHE_DIR") or default).expanduser().absolute()
