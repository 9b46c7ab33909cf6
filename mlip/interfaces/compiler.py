"""Compile one of the package's C++ files when it is first needed, and keep the result beside the data caches."""

import ctypes
import hashlib
import logging
import os
import shlex
import shutil
import subprocess
from pathlib import Path

from mlip.config.schema import DataConfig
from mlip.data.cache.identity import cache_root
from mlip.locks import Busy, Lock

log = logging.getLogger(__name__)

SECONDS = 300  # for the compiler


class CannotBuild(Exception):
    """Says why, and what would mend it."""


def compiler(default: str) -> list[str]:
    words = shlex.split(os.environ.get("CXX", "")) or [default]
    if not shutil.which(words[0]):
        raise CannotBuild(f"there is no compiler {shlex.join(words)}; install one, or name it with CXX")
    return words


def built(source: Path, command: list[str], identity: object) -> ctypes.CDLL:
    """Once, however many processes ask. `identity` stands for all else that the result depends on."""
    digest = hashlib.sha256(repr([command, identity]).encode() + source.read_bytes()).hexdigest()[:16]
    path = cache_root(DataConfig()) / ".built" / f"{source.stem}-{digest}.so"
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with Lock(path.with_suffix(".lock")).acquire(timeout=SECONDS + 60):
                if not path.exists():
                    _compile([*command, "-std=c++17", "-shared", "-fPIC", str(source)], path)
        return ctypes.CDLL(str(path))
    except (OSError, Busy, subprocess.TimeoutExpired) as error:
        raise CannotBuild(f"{path} cannot be written or loaded ({error!r}); MLIP_CACHE_DIR moves it") from error


def _compile(command: list[str], path: Path) -> None:
    log.info("Building %s, which is needed only once", path)
    draft, messages = path.with_suffix(".draft"), path.with_suffix(".log")
    with messages.open("w") as file:
        done = subprocess.run([*command, "-o", str(draft)], stdout=file, stderr=file, timeout=SECONDS)
    if done.returncode:
        raise CannotBuild(f"{command[0]} failed; its messages are in {messages}")
    draft.replace(path)
