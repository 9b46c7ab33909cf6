"""`mlip lammps` runs a LAMMPS input script whose pair style is a model."""

import argparse
import os
import signal
import time
from collections.abc import Sequence
from pathlib import Path

from mlip.core.errors import UserError
from mlip.system.allocator import keep_freed_memory
from mlip.system.launcher import detect_launch

WAIT_FOR_RANK_0 = 10  # seconds


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        "mlip lammps",
        description="Run a LAMMPS input script that has the lines `pair_style mlip` and "
        "`pair_coeff * * MODEL ELEMENT ...`, with an element for each atom type. Under mpirun, it runs on all ranks.",
        epilog="LAMMPS's own switches, such as -var T 300 or -log md.log, may follow SCRIPT.",
        allow_abbrev=False,
    )
    parser.add_argument("script", type=Path, metavar="SCRIPT")
    parser.add_argument("--device", default="auto", help="auto (a GPU if there is one), cpu, cuda or cuda:N")
    parser.add_argument("--dtype", choices=("float32", "float64"), default="float32")
    parser.add_argument("--compile", action="store_true", help="compile the model first, for faster steps")
    options, switches = parser.parse_known_args(arguments)
    launch = detect_launch(os.environ)

    from mlip.integrations.lammps.script import run_script  # torch takes seconds to import

    keep_freed_memory()
    # Ctrl-C ends the process, as it does `lmp`: a KeyboardInterrupt could not pass through LAMMPS.
    previous = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        run_script(options.script, switches, launch, options.device, options.dtype, options.compile)
    except UserError:
        if launch.rank:  # if rank 0 has the same error, it says it for all, and the launcher ends the others
            time.sleep(WAIT_FOR_RANK_0)
        raise
    finally:
        signal.signal(signal.SIGINT, previous)
