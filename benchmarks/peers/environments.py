"""Each peer in a virtual environment of its own, with the same torch as mlip."""

import os
import subprocess
import sys
import venv
from importlib.metadata import version
from pathlib import Path

PACKAGES = {
    "mace": ["mace-torch==0.3.17"],
    "nequip": ["nequip==0.19.1"],
    "schnetpack": ["schnetpack==2.0.4"],
    "nep": ["torchnep[ase]==1.0.7", "nep-adapters==1.0.3"],
    "symmetrix": ["mace-torch==0.3.17", "symmetrix-xl==0.1.1"],  # it compiles its kernels, with a C++20 compiler
}
ROOT = Path(__file__).parents[2]
DEFAULT_FOLDER = ROOT / "runs" / "peers"


def python_of(peer: str, folder: Path) -> str:
    """Installs on first use."""
    if peer == "mlip":
        return sys.executable
    home = folder.resolve() / peer
    python, installed = str(home / "bin" / "python"), home / "installed"
    if not installed.exists():
        venv.create(home, with_pip=True)
        torch = f"torch=={version('torch').partition('+')[0]}"
        subprocess.run([python, "-m", "pip", "install", "-q", torch, *PACKAGES[peer]], check=True)
        installed.touch()
    return python


def variables(threads: int) -> dict[str, str]:
    return os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": str(threads), "WANDB_MODE": "disabled"}
