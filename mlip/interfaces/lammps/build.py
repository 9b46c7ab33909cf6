"""Compile pair_mlip.cpp against the LAMMPS that is loaded, once, and keep the result."""

import ctypes
import hashlib
import importlib.metadata
import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from mlip.config.schema import DataConfig
from mlip.data.cache.identity import cache_root
from mlip.locks import Busy, Lock

log = logging.getLogger(__name__)

SOURCE = Path(__file__).with_name("pair_mlip.cpp")
HEADERS = "MLIP_LAMMPS_HEADERS"  # the variable that names their folder
SECONDS = 300  # for the compiler


class CannotBuild(Exception):
    """Says why, and what would mend it."""


def load_pair_style(lammps: Any) -> ctypes.CDLL:
    command, library = _command(lammps), Path(lammps.lib._name)
    # A class that was compiled for another build of LAMMPS would crash in this one.
    stamp = (library.stat().st_size, library.stat().st_mtime_ns) if library.is_file() else ()
    identity = repr([command, str(library), stamp, lammps.version(), lammps.installed_packages]).encode()
    digest = hashlib.sha256(identity + SOURCE.read_bytes()).hexdigest()[:16]
    path = cache_root(DataConfig()) / ".lammps" / f"pair-{digest}.so"
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with Lock(path.with_suffix(".lock")).acquire(timeout=SECONDS + 60):
                if not path.exists():  # or another rank has built it meanwhile
                    _compile(command, path)
        return ctypes.CDLL(str(path))
    except (OSError, Busy, subprocess.TimeoutExpired) as error:
        raise CannotBuild(f"{path} cannot be written or loaded ({error!r}); MLIP_CACHE_DIR moves it") from error


def _command(lammps: Any) -> list[str]:
    package = Path(str(sys.modules["lammps"].__file__)).parent
    headers = Path(os.environ.get(HEADERS) or package / "include/lammps").expanduser().absolute()
    if not (headers / "pair.h").is_file():
        raise CannotBuild(f"{headers} has no pair.h; set {HEADERS} to the src folder that this LAMMPS was built from")
    if (version := headers / "version.h").is_file():
        date = re.search(r'"(\d+) (\w{3})\w* (\d{4})"', version.read_text())
        built = str(lammps.version())
        if date and (int(date[1]), date[3]) != (int(built[6:]), built[:4]):
            raise CannotBuild(f"{headers} is of LAMMPS {date[0]}, and the one that is loaded is of {built}")
    folders, compiler = [headers], "c++"
    if not lammps.has_mpi_support:
        folders.append(headers / "STUBS")
    elif headers.is_relative_to(package) and (of_mpich := mpich_files("mpi.h")):
        folders.append(of_mpich[0].parent)
    else:
        compiler = "mpicxx"
    words = shlex.split(os.environ.get("CXX") or compiler)
    if not words or not shutil.which(words[0]):
        raise CannotBuild(f"there is no compiler {shlex.join(words)}; install one, or name it with CXX")
    sizes = {(4, 4): "SMALLSMALL", (8, 4): "SMALLBIG", (8, 8): "BIGBIG"}
    size = sizes[lammps.extract_setting("bigint"), lammps.extract_setting("tagint")]
    unresolved = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
    flags = ["-std=c++17", "-O2", "-shared", "-fPIC", f"-DLAMMPS_{size}", *unresolved]
    return [*words, *flags, *(f"-I{folder}" for folder in folders)]


def mpich_files(*names: str) -> list[Path]:
    """Of PyPI's MPICH, which PyPI's LAMMPS is built on. They lie where neither the loader nor a compiler looks."""
    try:
        return [Path(file.locate()).resolve() for file in importlib.metadata.files("mpich") or [] if file.name in names]
    except importlib.metadata.PackageNotFoundError:
        return []


def _compile(command: list[str], path: Path) -> None:
    log.info("Building pair_style mlip for this LAMMPS, once: %s", path)
    draft, messages = path.with_suffix(".draft"), path.with_suffix(".log")
    with messages.open("w") as file:
        done = subprocess.run([*command, str(SOURCE), "-o", str(draft)], stdout=file, stderr=file, timeout=SECONDS)
    if done.returncode:
        raise CannotBuild(f"{command[0]} failed; its messages are in {messages}")
    draft.replace(path)
