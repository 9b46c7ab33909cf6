"""Compile one of the package's C++ files when it is first needed, and keep the result beside the data caches."""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
from pathlib import Path

import torch

from mlip.system.atomic import write_atomically
from mlip.system.installation import cache_root
from mlip.system.locks import Busy, Lock

log = logging.getLogger(__name__)

SECONDS = 300  # for the compiler
ENGINE = Path(__file__).with_name("engine.cpp")
FAST = ["-O3", "-fno-math-errno", "-ffp-contract=fast", "-fvisibility=hidden", "-pthread"]  # as in CMakeLists.txt
INSTRUCTIONS = {"AVX512": ["-mavx512f", "-mavx512vl", "-mfma"], "AVX2": ["-mavx2", "-mfma"]}  # by torch's names


class CannotBuild(Exception):
    """Says why a library cannot be built, with a hint."""


def compiler(default: str) -> list[str]:
    """Return the command that `CXX` names. It need not exist on a node that finds its libraries built."""
    try:
        return shlex.split(os.environ.get("CXX", "")) or [default]
    except ValueError as error:
        raise CannotBuild(f"CXX={os.environ['CXX']} cannot be split into words ({error}); mend its quoting") from None


def sources_with_engine(source: Path) -> list[Path]:
    return [source, ENGINE, *sorted({*ENGINE.parent.glob("*.h"), *source.parent.glob("*.h")})]


def built_with_engine(source: Path, command: list[str], identity: object = None) -> ctypes.CDLL:
    """Load a library of `source` and the engine, for the widest vectors that torch finds this processor to have."""
    instructions = INSTRUCTIONS.get(torch.backends.cpu.get_cpu_capability(), [])
    identity = identity, platform.machine(), [_digest(file.read_bytes()) for file in sources_with_engine(source)]
    return built(source, [*command, *FAST, *instructions, f"-I{ENGINE.parent}", str(ENGINE)], identity)


def built(source: Path, command: list[str], identity: object) -> ctypes.CDLL:
    """Load the library, which is compiled once, however many processes ask, and again if it has been damaged.

    `identity` stands for all that the result depends on, beside the source and the command.
    """
    options = [word for word in command if word.startswith("-")]
    family = f"{source.stem}-{_digest(repr([options, identity]).encode() + source.read_bytes())}"
    path = cache_root() / ".built" / f"{family}-{_digest(repr(command).encode())}.so"
    try:
        if not shutil.which(command[0]):  # as on many compute nodes, where any other compiler's build will do
            if not (intact := next(filter(_is_intact, sorted(path.parent.glob(f"{family}-*.so"))), None)):
                raise CannotBuild(f"there is no compiler {command[0]}; install one, or name it with CXX")
            path = intact
        elif not _is_intact(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with Lock(path.with_suffix(".lock")).acquire(timeout=SECONDS + 60):
                if not _is_intact(path):
                    _compile([*command, "-std=c++17", "-shared", "-fPIC", str(source)], path)
        return ctypes.CDLL(str(path))
    except (OSError, Busy, subprocess.TimeoutExpired) as error:
        raise CannotBuild(f"{path} cannot be written or loaded ({error!r}); MLIP_CACHE_DIR moves it") from error


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _is_intact(path: Path) -> bool:
    """Compare a library with its checksum, since loading a damaged one would crash the process."""
    try:
        return path.with_suffix(".checksum").read_bytes() == _digest(path.read_bytes()).encode()
    except OSError:
        return False


def _compile(command: list[str], path: Path) -> None:
    log.info("Building %s, which is needed only once", path)
    draft, messages = path.with_suffix(".draft"), path.with_suffix(".log")
    with messages.open("w") as file:
        done = subprocess.run([*command, "-o", str(draft)], stdout=file, stderr=file, timeout=SECONDS)
    if done.returncode:
        raise CannotBuild(f"{command[0]} failed; its messages are in {messages}")
    write_atomically(path.with_suffix(".checksum"), _digest(draft.read_bytes()))
    draft.replace(path)
