"""Compile pair_mlip.cpp against the LAMMPS that is loaded."""

import ctypes
import importlib.metadata
import os
import re
import sys
from pathlib import Path
from typing import Any

from mlip.inference.native.compiler import CannotBuild, built, compiler

HEADERS = "MLIP_LAMMPS_HEADERS"  # the variable that names their folder


def load_pair_style(lammps: Any) -> ctypes.CDLL:
    # A class that was compiled for another build of LAMMPS would crash in this one.
    library = Path(lammps.lib._name)
    stamp = (library.stat().st_size, library.stat().st_mtime_ns) if library.is_file() else ()
    included = Path(__file__).with_name("fix_watch.h").read_bytes()
    identity = str(library), stamp, lammps.version(), lammps.installed_packages, included
    return built(Path(__file__).with_name("pair_mlip.cpp"), _command(lammps), identity)


def _command(lammps: Any) -> list[str]:
    package = Path(str(sys.modules["lammps"].__file__)).parent
    headers = Path(os.environ.get(HEADERS) or package / "include/lammps").expanduser().absolute()
    if not (headers / "pair.h").is_file():
        raise CannotBuild(f"{headers} has no pair.h; set {HEADERS} to the src folder that this LAMMPS was built from")
    if (version := headers / "version.h").is_file():
        date = re.search(r'"(\d+) (\w{3})\w* (\d{4})"', version.read_text())
        loaded = str(lammps.version())
        if date and (int(date[1]), date[3]) != (int(loaded[6:]), loaded[:4]):
            raise CannotBuild(f"{headers} is of LAMMPS {date[0]}, and the one that is loaded is of {loaded}")
    folders, usual = [headers], "c++"
    if not lammps.has_mpi_support:
        folders.append(headers / "STUBS")
    elif headers.is_relative_to(package) and (of_mpich := mpich_files("mpi.h")):
        folders.append(of_mpich[0].parent)
    else:
        usual = "mpicxx"
    sizes = {(4, 4): "SMALLSMALL", (8, 4): "SMALLBIG", (8, 8): "BIGBIG"}
    size = sizes[lammps.extract_setting("bigint"), lammps.extract_setting("tagint")]
    unresolved = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
    flags = ["-O2", "-fno-strict-aliasing", f"-DLAMMPS_{size}", *unresolved]
    return [*compiler(usual), *flags, *(f"-I{folder}" for folder in folders)]


def mpich_files(*names: str) -> list[Path]:
    """Find files of PyPI's MPICH, which PyPI's LAMMPS is built on. Neither the loader nor a compiler looks there."""
    try:
        return [Path(file.locate()).resolve() for file in importlib.metadata.files("mpich") or [] if file.name in names]
    except importlib.metadata.PackageNotFoundError:
        return []
