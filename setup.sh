#!/bin/sh
# Set up .venv if need be, then run a command in it: ./setup.sh python train.py
# MLIP_EXTRAS adds extras, as in MLIP_EXTRAS=lammps; PYTHON picks the interpreter (3.11 or newer).
# On Linux, torch comes built for CUDA 13, which needs driver 580 and has no V100. For another, see docs/install.md.
set -e
root=$(cd "$(dirname "$0")" && pwd)
venv=$root/.venv
extras=dev${MLIP_EXTRAS:+,$MLIP_EXTRAS}
wanted="$extras $(cat "$root/pyproject.toml" "$0" | cksum)"
if ! grep -qxF "$wanted" "$venv/installed" 2>/dev/null; then
    "${PYTHON:-python3}" -m venv "$venv"
    # The torch that the tests pass on, unless you have put another in .venv. It has no build for Python 3.15.
    "$venv/bin/python" -m pip show -q torch 2>/dev/null ||
        "$venv/bin/python" -m pip install 'torch==2.13.0; python_version < "3.15"'
    "$venv/bin/python" -m pip install -e "$root[$extras]"
    echo "$wanted" >>"$venv/installed"
fi
PATH=$venv/bin:$PATH
exec "$@"
