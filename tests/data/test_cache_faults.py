"""The cache under damage, stalls, kills and limits, in real processes."""

import contextlib
import gzip
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from ase.build import bulk

from tests import ranks
from tests.data.samples import crystals, write
from tests.ranks import run, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks at processes through /proc")

MLIP = [sys.executable, "-m", "mlip"]


def after(statements):
    """The `mlip` command, in a process that runs these first."""
    return [sys.executable, "-c", f"{statements}\nfrom mlip.cli.main import main\nraise SystemExit(main())"]


def inspect(path, command=MLIP):
    return run([*command, "inspect", "--datadir", path], timeout=60)


def assert_explained(result, status, *phrases):
    assert result.returncode == status and "Traceback" not in result.stderr, result.stderr
    for phrase in phrases:
        assert str(phrase) in result.stderr


@pytest.fixture
def data(tmp_path):
    return write(tmp_path / "a.xyz", crystals(12))


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    """A compressed file that is large enough to get a worker, and keeps it busy for minutes."""
    folder = tmp_path_factory.mktemp("endless")
    text = write(folder / "a.xyz", crystals(1)).read_bytes() * 15_000
    (folder / "a.xyz.gz").write_bytes(gzip.compress(text, 0) + gzip.compress(text, 1) * 100)
    return folder / "a.xyz.gz"


@contextlib.contextmanager
def job(*command):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, command)), cwd=ranks.ROOT, start_new_session=True, **pipes) as process:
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
    return [int(pid) for path in Path(f"/proc/{process.pid}/task").glob("*/children") for pid in read(path).split()]


def read(path):
    with contextlib.suppress(OSError):
        return Path(path).read_text()
    return ""


def workers(builder):
    commands = {pid: read(f"/proc/{pid}/cmdline") for pid in children(builder)}
    own = read(f"/proc/{builder.pid}/cmdline")  # a child has it between fork and exec
    return [pid for pid, command in commands.items() if command not in ("", own) and "tracker" not in command]


def busy_worker(builder, cache):
    wait_for(lambda: any(path.stat().st_size for path in cache.glob("*.building-*/part-0/table.bin")), 60)
    return workers(builder)[0]


def test_zeroed_forces_are_rebuilt(data, cache):
    inspect(data)
    (forces,) = cache.glob("*/forces.bin")
    content = forces.read_bytes()
    forces.write_bytes(bytes(len(content)))
    assert_explained(inspect(data), 0, "is damaged (forces.bin has changed)")
    assert forces.read_bytes() == content


@pytest.mark.slow
def test_training_stops_at_damage_in_a_large_cache_and_the_same_command_mends_it(data, cache, tmp_path_factory):
    inspect(data)
    (forces,) = cache.glob("*/forces.bin")
    content = forces.read_bytes()
    forces.write_bytes(bytes(len(content)))
    large = after("from mlip.data.cache import integrity; integrity.SMALL_BYTES = 0")
    train = [*large, "train", "--datadir", data, f"run_dir={tmp_path_factory.mktemp('run')}", "trainer.max_steps=1"]
    assert_explained(run(train, timeout=120), 1, forces.parent, "Repeat the command")
    assert_explained(inspect(data, large), 0, "built again")
    assert forces.read_bytes() == content


def test_chmod_and_touch_build_nothing(data, cache):
    inspect(data)
    before = {path: path.stat().st_mtime_ns for path in cache.glob("*/table.bin")}
    data.chmod(0o600)
    os.utime(data, (1, 1))
    assert inspect(data).returncode == 0
    assert {path: path.stat().st_mtime_ns for path in cache.glob("*/table.bin")} == before


@pytest.mark.slow
def test_a_file_size_limit_is_explained(data, cache):
    limited = after("import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))")
    assert_explained(inspect(data, limited), 2, cache, "ulimit -f")
    assert not list(cache.glob("*.building-*"))


@pytest.mark.slow
def test_a_disk_that_a_worker_fills_is_named(endless, cache):
    small_disk = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=300k none "$0" && exec "$@"', cache]
    if run(["sh", "-c", '"$@"', "-", *small_disk, "true"]).returncode:
        pytest.skip("no mount namespace can be made")
    assert_explained(inspect(endless, [*small_disk, *MLIP]), 2, cache, "the disk is full")


@pytest.mark.slow
def test_running_out_of_memory_names_the_frame(tmp_path):
    path = write(tmp_path / "a.xyz", [*crystals(2), bulk("Cu", cubic=True, a=1.2).repeat(20)])
    limited = after("""
import resource, mlip.cli.inspect, mlip.graph.neighbors
mlip.graph.neighbors.import_vesin_alone()
limit = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (200 << 20)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))""")
    assert_explained(inspect(path, limited), 1, "a.xyz frame 2: memory ran out")


@pytest.mark.slow
def test_a_killed_worker_is_explained(endless, cache):
    with job(*MLIP, "inspect", "--datadir", endless) as builder:
        os.kill(busy_worker(builder, cache), signal.SIGKILL)
        assert_explained(finished(builder), 1, "killed by SIGKILL in reading a.xyz.gz", "memory")
    assert not list(cache.glob("*.building-*"))


@pytest.mark.slow
def test_a_worker_on_a_compressed_file_ends_with_its_killed_builder(endless, cache):
    with job(*MLIP, "inspect", "--datadir", endless) as builder:
        worker = busy_worker(builder, cache)
        builder.kill()
        try:
            assert_explained(finished(builder, 10), -signal.SIGKILL)
        except subprocess.TimeoutExpired:
            os.kill(worker, signal.SIGKILL)
            raise


@pytest.mark.slow
def test_a_rank_gives_up_on_a_frozen_builder(endless, cache, tmp_path):
    with job(*MLIP, "inspect", "--datadir", endless) as builder:
        os.kill(busy_worker(builder, cache), signal.SIGSTOP)
        builder.send_signal(signal.SIGSTOP)
        with job(*MLIP, "train", "--datadir", endless, f"run_dir={tmp_path}", "parallel.timeout=1") as rank:
            named = f"process {builder.pid} on {os.uname().nodename}"
            assert_explained(finished(rank, 40), 1, named, cache, "no progress for 1 s")


@pytest.mark.slow
def test_a_builder_gives_up_on_a_frozen_worker_but_not_on_a_busy_one(endless, cache, tmp_path):
    with job(*MLIP, "train", "--datadir", endless, f"run_dir={tmp_path}", "parallel.timeout=2") as builder:
        worker = busy_worker(builder, cache)
        with pytest.raises(subprocess.TimeoutExpired):
            builder.wait(3)
        os.kill(worker, signal.SIGSTOP)
        assert_explained(finished(builder, 20), 1, "a.xyz.gz", f"process {worker} on", "no progress for 2 s")
    assert not list(cache.glob("*.building-*"))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_a_signal_to_the_job_as_workers_start_is_quiet_and_leaves_no_draft(endless, cache, number):
    with job(*MLIP, "inspect", "--datadir", endless) as builder:
        wait_for(lambda: any("numpy" in read(f"/proc/{pid}/maps") for pid in workers(builder)), 60)
        os.killpg(builder.pid, number)
        result = finished(builder)
    assert (result.returncode, result.stderr) == (75, "stopped by a signal; the same command carries on\n")
    assert not list(cache.glob("*.building-*"))
