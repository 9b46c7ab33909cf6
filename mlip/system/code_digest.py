"""Identify the installed code, since two checkouts can have one version number."""

import hashlib
from pathlib import Path

from mlip.core.version import PACKAGE_FOLDER

# Taken on import: a process that outlives an upgrade still runs the code that it began with.
CODE_DIGEST = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(PACKAGE_FOLDER.rglob("*.py"))))).hexdigest()[:16]
