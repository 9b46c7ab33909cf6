"""Check that `torch.compile` has what it needs. The model itself would take minutes to compile."""

import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import torch

from mlip.workflows.doctor.report import CheckResult
from mlip.workflows.doctor.time_limit import OutOfTime, time_limit

SECONDS = 20
_OTHERWISE = "Until then training runs uncompiled, and more slowly"


def check_compiler(device: torch.device, wanted: str) -> CheckResult:
    """Check this rank's compiler. The worst result is a warning, since a job carries on without one."""
    if wanted == "false":
        return CheckResult("skipped", "trainer.compile=false")
    try:
        with time_limit(SECONDS):
            return _try_triton(device) if device.type == "cuda" else _try_cpp()
    except OutOfTime:
        hint = "if the node is not just busy, put TMPDIR and TORCHINDUCTOR_CACHE_DIR on a local disk"
        return CheckResult("warning", f"a few lines took more than {SECONDS} s to compile; {hint}")


def _try_triton(device: torch.device) -> CheckResult:
    values = torch.linspace(0, 1, 64, device=device)
    try:
        found = torch.compile(lambda x: x.sin() * 2, fullgraph=True)(values)
        torch.testing.assert_close(found, values.sin() * 2)
    except Exception as error:  # compilation fails in many ways
        cause = str(error).strip().partition("\n")[0]
        hint = "it needs the triton package that torch came with, a C compiler (CC) and Python's headers"
        return CheckResult("warning", f"torch.compile failed on a small function ({cause}); {hint}. {_OTHERWISE}")
    return CheckResult("ok", "torch.compile built a small function for the GPU")


def _try_cpp() -> CheckResult:
    """Ask of the compiler what Inductor does. Inductor itself spends over ten seconds on the smallest function."""
    is_mac = sys.platform == "darwin"
    compiler = os.environ.get("CXX", "clang++" if is_mac else "g++")
    flags = [
        "-std=c++20",
        f"-I{sysconfig.get_path('include')}",
        *(["-c"] if is_mac else ["-fopenmp", "-shared", "-fPIC"]),
    ]
    hint = f"load or install g++ 10 or newer and Python's headers, or name another compiler in CXX. {_OTHERWISE}"
    with tempfile.TemporaryDirectory(prefix="mlip-") as scratch:
        Path(scratch, "probe.cpp").write_text("#include <Python.h>\nint probe() { return 0; }\n")
        command = [compiler, *flags, f"{scratch}/probe.cpp", "-o", f"{scratch}/probe"]
        try:
            result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        except OSError as error:
            return CheckResult("warning", f"the C++ compiler {compiler} cannot be run ({error.strerror}); {hint}")
    if result.returncode:
        cause = next((line for line in result.stderr.splitlines() if "error" in line), f"status {result.returncode}")
        return CheckResult("warning", f"{compiler} failed on a small file ({cause.rpartition('error: ')[2]}); {hint}")
    return CheckResult("ok", f"{compiler} builds C++20 with {'' if is_mac else 'OpenMP and '}Python's headers")
