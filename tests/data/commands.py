"""Many `mlip` commands in one real process, under a cap on its memory and on the time of each."""

import json
import sys
from types import SimpleNamespace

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
