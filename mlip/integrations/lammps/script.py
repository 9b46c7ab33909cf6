"""Run a LAMMPS input script that names a model as it would any potential:

    pair_style mlip [head NAME] [charge Q] [spin M] [origin atoms]
    pair_coeff * * MODEL ELEMENT_OF_TYPE_1 ELEMENT_OF_TYPE_2 ...

The style is a real one (pair.py) if that can be built. Otherwise `fix external` stands in for it (external.py).
"""

import contextlib
import ctypes
import functools
import logging
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mlip.core.errors import TrainingError, UserError, exit_status
from mlip.inference.native.compiler import CannotBuild
from mlip.inference.select import select_engine
from mlip.integrations.lammps import external
from mlip.integrations.lammps.commands import execute, execute_text, read_script, with_includes
from mlip.integrations.lammps.pair import PairStyle, load_pair_style, mpich_files
from mlip.system.devices import choose_device, too_many_ranks
from mlip.system.launcher import Launch

log = logging.getLogger(__name__)

OLDEST_LAMMPS = 20250722
_DEVICE_SWITCH = "--device "
_CLEAR = re.compile(r"^[ \t]*clear[ \t]*(#.*)?$", re.MULTILINE)


def run_script(script: Path, switches: Sequence[str], launch: Launch, device: str, dtype: str, compile: bool) -> None:
    """Run the script in a new LAMMPS. `switches` are LAMMPS's own, such as `-var T 300`."""
    lammps = open_lammps(switches)
    ranks = lammps.extract_setting("universe_size")
    with contextlib.closing(lammps) if ranks == 1 else contextlib.nullcontext():
        if lammps.version() < OLDEST_LAMMPS:
            raise UserError(
                f"LAMMPS {lammps.version()} is too old: mlip needs 2025.7.22 or newer; "
                'install that with: pip install "lammps[mpi]>=2025.7.22"'
            )
        if ranks != launch.size > 1:
            raise UserError(
                f"{launch.launcher} started {launch.size} processes, and LAMMPS sees {ranks}; "
                "use the mpirun of the MPI that this LAMMPS was built with"
            )
        text = read_script(script)
        _check_restart(script, with_includes(text))
        chosen = choose_device(device, launch if launch.size > 1 else None, _DEVICE_SWITCH)
        open_engine = functools.partial(select_engine, device=chosen, dtype=dtype)
        try:
            library = load_pair_style(lammps)
        except CannotBuild as reason:
            if ranks > 1:
                raise UserError(f"several ranks need the real pair style, but {reason}") from None
            log.warning("%s The cause: %s", external.COSTS, reason)
            external.run_script(lammps, script, text, open_engine, compile)
        else:
            if compile and launch.size > 1:
                log.warning("not compiling: on several ranks the model runs uncompiled")
            compile = compile and launch.size == 1
            if launch.size > 1:
                _share_machine(library, launch, chosen)
            native = (dtype, chosen.type) == ("float32", "cpu")
            style = PairStyle(lammps, library, functools.partial(open_engine, native=False), compile, native)
            _run(style, script, text, ranks)


def _run(style: PairStyle, script: Path, text: str, ranks: int) -> None:
    """Run the script with the real pair style. All ranks leave together, and only the first one raises."""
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


def _check_restart(script: Path, everything: str) -> None:
    """Refuse to run on with whatever pair style a restart file holds, which is never the model."""
    commands = set(re.findall(r"^[ \t]*(\w+)", everything, re.MULTILINE))
    may_name_a_style = re.search(r"^[^#\n]*(pair_style|(include|jump)\s.*\$)", everything, re.MULTILINE)
    if "read_restart" in commands and commands & {"run", "minimize"} and not may_name_a_style:
        raise UserError(f"{script}: a restart file does not hold the model; after read_restart, add {external.USAGE}")


def _share_machine(library: ctypes.CDLL, launch: Launch, device: torch.device) -> None:
    """Refuse ranks that share a GPU, and divide a node's cores among its ranks."""
    # A scheduler may show each rank its own GPU as number 0, so only the UUIDs tell.
    mine = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""
    uuids = np.zeros(launch.size, "S64")
    library.mlip_gather(np.array(mine, uuids.dtype).ctypes, uuids.ctypes, uuids.itemsize)
    if len(set(gpus := uuids[uuids != b""])) < len(gpus):
        raise too_many_ranks(len(gpus), len(set(gpus)), _DEVICE_SWITCH)
    if "OMP_NUM_THREADS" not in os.environ:
        usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        torch.set_num_threads(max(1, min(usable, (os.cpu_count() or 1) // launch.local_size)))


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
