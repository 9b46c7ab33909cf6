"""Run commands in real processes: many under a cap on memory and time, or one as a job that a test can signal."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

from tests.paths import ROOT
from tests.ranks import run

_DRIVER = """
import contextlib, io, json, resource, signal, sys
resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
from mlip.cli.main import main
for name, arguments in json.loads(sys.argv[1]).items():
    signal.alarm(30)
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        status = main(arguments)
    print(json.dumps([name, {"status": status, "out": out.getvalue(), "err": err.getvalue()}]), flush=True)
"""


def run_commands(commands):
    """The status and output of each command, by name. One that hangs or crashes is missing, as are those after it."""
    done = run([sys.executable, "-c", _DRIVER, json.dumps(commands, default=str)])
    print(done.stderr)
    return {name: SimpleNamespace(**result) for name, result in map(json.loads, done.stdout.splitlines())}


@contextlib.contextmanager
def job(*command):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, command)), cwd=ROOT, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            for pid in children(process):
                os.kill(pid, signal.SIGKILL)
            process.kill()


def finished(process, timeout=30):
    """Returns only when every process that shares its output has ended."""
    output = process.communicate(timeout=timeout)
    return subprocess.CompletedProcess(process.args, process.returncode, *output)


def children(process):
    return [int(pid) for path in Path(f"/proc/{process.pid}/task").glob("*/children") for pid in text_of(path).split()]


def text_of(path):
    with contextlib.suppress(OSError):
        return Path(path).read_text()
    return ""
