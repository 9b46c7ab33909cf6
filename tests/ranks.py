"""Real processes on loopback, with a timeout."""

import contextlib
import gc
import multiprocessing
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.paths import ROOT

_FORKS = multiprocessing.get_context("forkserver")
_SLOW_TO_IMPORT = """
    mlip.api mlip.cli.train mlip.workflows.train.sweep mlip.workflows.doctor.examination mlip.parallel.fsdp
    torch._dynamo ase.io matplotlib.figure vesin
"""
_FORKS.set_forkserver_preload(_SLOW_TO_IMPORT.split())


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run(command, timeout=300, **options):
    """Like subprocess.run, but a timeout lets the launcher take its ranks down with it."""
    options = {"cwd": ROOT, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    with subprocess.Popen([str(word) for word in command], **options) as process:
        try:
            output = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            process.terminate()
            raise AssertionError(f"timed out: {process.communicate()}") from None
    return subprocess.CompletedProcess(command, process.returncode, *output)


def torchrun(ranks, *arguments, timeout=300):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    return run([*launcher, "--master-addr=127.0.0.1", f"--master-port={free_port()}", *arguments], timeout)


class WarmPython:
    """Run `python ARGUMENTS` in a real process that is forked from one that has imported torch, which saves seconds.

    It has the methods of `subprocess.Popen` that the tests use. It skips Python's shutdown, and a changed PYTHONPATH
    does not reach it. `before()` runs first in the new process.
    """

    def __init__(self, arguments, stdout, stderr, env=None, cwd=ROOT, before=None):
        for path in (stdout, stderr):
            path.write_text("")
        words = [str(word) for word in arguments]
        self._process = _FORKS.Process(
            target=_be_python, args=(words, stdout, stderr, dict(env or os.environ), cwd, before)
        )
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("python", timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _be_python(words, stdout, stderr, env, cwd, before):
    gc.freeze()  # or a collection would copy all the memory that was inherited
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    for descriptor, path in ((1, stdout), (2, stderr)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    if before:
        before()
    first, *rest = words
    if first == "-c":
        sys.argv = [first, *rest[1:]]
        exec(rest[0], {"__name__": "__main__"})
    elif first == "-m":
        sys.argv = rest
        runpy.run_module(rest[0], run_name="__main__")
    else:
        sys.argv = words
        runpy.run_path(first, run_name="__main__")


def python(*arguments, timeout=300, **options):
    """Like `run([sys.executable, *arguments])`, in a `WarmPython`."""
    with tempfile.TemporaryDirectory() as folder:
        streams = Path(folder, "stdout"), Path(folder, "stderr")
        process = WarmPython(arguments, *streams, **options)
        try:
            return subprocess.CompletedProcess(arguments, process.wait(timeout), *map(Path.read_text, streams))
        finally:
            process.kill()


def rank_environments(ranks):
    """Return what a launcher would leave in the environment of each rank."""
    shared = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    places = [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(ranks)]
    return [os.environ | {name: str(value) for name, value in place.items()} for place in places]


@contextlib.contextmanager
def started(ranks, *arguments, logs, cold=False):
    """Start a Python for each rank with no launcher above them, so that a test can signal each. Rank r writes logs/r.

    They are `WarmPython`s, unless a test of Python's own start or end asks for `cold` ones.
    """
    logs.mkdir(exist_ok=True)
    processes = []
    try:
        for rank, env in enumerate(rank_environments(ranks)):
            log = logs / str(rank)
            if cold:
                with log.open("w") as stream:
                    command = [sys.executable, *map(str, arguments)]
                    processes.append(subprocess.Popen(command, cwd=ROOT, env=env, stdout=stream, stderr=stream))
            else:
                processes.append(WarmPython(arguments, log, log, env))
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def run_ranks(ranks, *arguments, logs, timeout=300, cold=False):
    with started(ranks, *arguments, logs=logs, cold=cold) as processes:
        statuses = [process.wait(timeout) for process in processes]
    assert statuses == [0] * ranks, "\n".join(path.read_text()[-4000:] for path in sorted(logs.iterdir()))


def wait_for(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.01)
