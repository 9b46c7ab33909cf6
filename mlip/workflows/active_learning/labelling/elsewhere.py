"""Lay a round's frames out for a user who runs the DFT: a folder for each, and a job array that visits them."""

from collections.abc import Mapping
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms

from mlip.system.owned_folder import OwnedFolder
from mlip.workflows.teaching.structures import as_xyz

INPUTS = ("structure.xyz", "POSCAR")
_SCRIPT = """#!/bin/sh
# Run a command in the folder of each frame on which it has not yet succeeded. From this folder:
#     sbatch [OPTIONS] label.sbatch COMMAND...
#SBATCH --job-name=mlip-label
#SBATCH --array=0-{last}{at_once}
#SBATCH --output=frames/%4a/.slurm.out
[ $# -gt 0 ] || {{ echo "usage: sbatch label.sbatch COMMAND..." >&2; exit 2; }}
cd "frames/$(printf %04d "$SLURM_ARRAY_TASK_ID")" || exit
[ -e .done ] || {{ "$@" && touch .done; }}
"""


def lay_out(owner: OwnedFolder, folder: Path, script: Path, frames: Mapping[int, Atoms], workers: int | None) -> None:
    owner.write(script, _SCRIPT.format(last=len(frames) - 1, at_once=f"%{workers}" if workers else ""))
    with owner.drafting(folder) as draft:
        for index, atoms in frames.items():
            owner.make_folder(place := draft / f"{index:04d}")
            atoms = atoms[np.argsort(atoms.get_chemical_symbols(), kind="stable")]  # a POTCAR has each element once
            (place / INPUTS[0]).write_text(as_xyz([atoms]), "utf-8")
            if atoms.cell.rank == 3:
                ase.io.write(place / INPUTS[1], atoms, "vasp")
