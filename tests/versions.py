"""Train briefly on the lowest or the newest versions that pyproject.toml allows, in a new environment.

    python3.11 tests/versions.py lowest
    python3.14 tests/versions.py newest

The environment gets the Python that runs this file, which needs only the standard library. It is no part of .ci/run,
since each end downloads a torch of several GB.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SHORT = "trainer.max_steps=6 trainer.device=cpu"  # SOAP refreshes its preconditioner on every fifth step
TWO_RANKS = "torchrun --nproc-per-node=2 --master-addr=127.0.0.1 -m mlip train"
COMMANDS = [
    "mlip train --help",
    f"mlip train {SHORT} run_dir=molecules",
    "mlip train trainer.max_steps=8 trainer.device=cpu run_dir=molecules",  # resumes
    f"mlip train {SHORT} --datadir copper_gold run_dir=crystals",
    "mlip evaluate crystals --output evaluation",
    f"{TWO_RANKS} {SHORT} parallel=fsdp1 run_dir=fsdp1",
    f"{TWO_RANKS} {SHORT} parallel=fsdp2 run_dir=fsdp2",
]


def lower_bounds():
    """Each dependency's name, and the lowest version that it is declared with."""
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    return dict(re.match(r"([\w-]+)>=([\d.]+)", requirement).groups() for requirement in declared)


def install(venv, end):
    bounds = lower_bounds()
    wanted = [f"{name}=={version}" for name, version in bounds.items()] if end == "lowest" else ["--upgrade", *bounds]
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    pip = [venv / "bin/python", "-m", "pip"]
    if subprocess.run([*pip, "install", "--quiet", "--no-compile", ROOT, *wanted]).returncode:
        sys.exit(f"pip cannot install the {end} versions on Python {sys.version.split()[0]}; its reason is above")
    installed = subprocess.run([*pip, "freeze"], check=True, capture_output=True, text=True).stdout.splitlines()
    print(f"Python {sys.version.split()[0]}:", *(line for line in installed if line.split("==")[0].lower() in bounds))


def succeeds(command, venv, folder):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}  # it would hide the install
    env |= {"PATH": f"{venv / 'bin'}{os.pathsep}{env['PATH']}", "MLIP_CACHE_DIR": str(folder / "cache")}
    result = subprocess.run(command.split(), cwd=folder, env=env, capture_output=True, text=True, timeout=900)
    print("FAILED" if result.returncode else "ok    ", command, flush=True)
    if result.returncode:
        print(result.stdout, result.stderr, flush=True)
    return result.returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("end", choices=["lowest", "newest"])
    parser.add_argument("--venv", type=Path, help="make the environment here and keep it, to look into a failure")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "copper_gold").symlink_to(ROOT / "data/copper_gold")
        venv = (options.venv or folder / "venv").absolute()
        install(venv, options.end)
        outcomes = [succeeds(command, venv, folder) for command in COMMANDS]
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
