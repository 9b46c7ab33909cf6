"""Run a LAMMPS input script that names a model as it would any potential:

    pair_style mlip [head NAME] [charge Q] [spin M]
    pair_coeff * * MODEL ELEMENT_OF_TYPE_1 ELEMENT_OF_TYPE_2 ...

The style is a real one (pair.py) if that can be built. Otherwise `fix external` stands in for it (external.py).
"""

import contextlib
import ctypes
import logging
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from mlip.errors import TrainingError, UserError, exit_status
from mlip.interfaces.committee import Committee
from mlip.interfaces.compiler import CannotBuild
from mlip.interfaces.lammps import external
from mlip.interfaces.lammps.build import load_pair_style, mpich_files
from mlip.interfaces.lammps.commands import execute, execute_text, read_script, with_includes
from mlip.interfaces.lammps.pair import PairStyle
from mlip.models.file import ModelFile
from mlip.parallel.devices import choose_device
from mlip.parallel.launcher import Launch

log = logging.getLogger(__name__)

_CLEAR = re.compile(r"^[ \t]*clear[ \t]*(#.*)?$", re.MULTILINE)
_NAMES_THE_FIX = re.compile(rf"^[^#\n]*(\bf_|\b(unfix|fix_modify)[ \t]+){external.FIX}\b", re.MULTILINE)
_DEFINES_A_FIX = re.compile(rf"^[ \t]*fix[ \t]+{external.FIX}[ \t]", re.MULTILINE)


def run_script(script: Path, switches: Sequence[str], launch: Launch, device: str, dtype: str, compile: bool) -> None:
    """`switches` are LAMMPS's own, such as `-var T 300`."""
    lammps = open_lammps(switches)
    ranks = lammps.extract_setting("universe_size")
    with contextlib.closing(lammps) if ranks == 1 else contextlib.nullcontext():
        if ranks != launch.size > 1:
            raise UserError(
                f"{launch.launcher} started {launch.size} processes, and LAMMPS sees {ranks}; "
                "use the mpirun of the MPI that this LAMMPS was built with"
            )
        text = read_script(script)
        everything = with_includes(text)
        try:
            if _NAMES_THE_FIX.search(everything) and not _DEFINES_A_FIX.search(everything):
                raise CannotBuild(f"{script} names the fix {external.FIX}; remove that")
            library = load_pair_style(lammps)
        except CannotBuild as reason:
            if ranks > 1:
                raise UserError(f"several ranks need the real pair style, but {reason}") from None
            log.warning("%s The cause: %s", external.COSTS, reason)
            external.run_script(lammps, script, text, everything, device=device, dtype=dtype, compile=compile)
        else:
            if compile and launch.size > 1:
                log.warning("not compiling: on several ranks the model runs uncompiled")
            compile = compile and launch.size == 1
            style = PairStyle(lammps, library, lambda file: _committee(file, launch, device, dtype), compile)
            _run(style, script, text, ranks)


def _run(style: PairStyle, script: Path, text: str, ranks: int) -> None:
    """All ranks leave together, and only the first one raises."""
    failure = None
    try:
        if _CLEAR.search(text):
            execute_text(style.lammps, _CLEAR.sub("clear\nmlip_add_style", text), script)
        else:
            execute(style.lammps, script, script)
    except (UserError, TrainingError) as error:
        if ranks > 1 and type(error.__cause__).__name__ == "MPIAbortException":  # LAMMPS's name for one rank's own
            style.abort(error)
        failure = type(own)(f"{script}: {own}") if (own := style.failure()) else error
    if ranks > 1:
        style.lammps.finalize()
    if failure:
        raise SystemExit(exit_status(failure)) if style.rank else failure


def _committee(file: ModelFile, launch: Launch, device: str, dtype: str) -> Committee:
    committee = Committee(file, choose_device(device, launch if launch.size > 1 else None), dtype)
    if launch.size > 1 and "OMP_NUM_THREADS" not in os.environ:
        usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        torch.set_num_threads(max(1, min(usable, (os.cpu_count() or 1) // launch.local_size)))
    return committee


def open_lammps(switches: Sequence[str]) -> Any:
    threads = torch.get_num_threads()
    try:
        from lammps import lammps

        for file in mpich_files("libmpi.so.12", "libmpi.12.dylib"):
            ctypes.CDLL(str(file))
        instance = lammps(cmdargs=list(switches))
    except (ImportError, OSError) as error:
        raise UserError(f'LAMMPS cannot be loaded ({error}); install it with: pip install "lammps[mpi]"') from error
    except Exception as error:  # LAMMPS has no class of its own for its errors
        raise UserError(f"LAMMPS did not start with the switches {shlex.join(switches)!r}: {error}") from error
    torch.set_num_threads(threads)  # LAMMPS sets OpenMP to one thread unless OMP_NUM_THREADS is set
    return instance
