"""One holder at a time, whatever the file system makes of flock."""

import errno
import fcntl
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from filelock import FileLock, Timeout

from mlip.system import locks
from mlip.system.locks import Busy, Lock, Lost
from tests.file_systems import KINDS, flock_of
from tests.ranks import run


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "BEAT_SECONDS", 0.02)
    return tmp_path / "a.lock"


@pytest.mark.parametrize("kind", ["flock", *KINDS])
def test_a_live_holder_keeps_others_out_until_it_lets_go(kind, path, monkeypatch):
    if kind != "flock":
        monkeypatch.setattr(fcntl, "flock", flock_of(kind))
    with Lock(path).acquire(0), pytest.raises(Busy):
        Lock(path).acquire(0)
    with Lock(path).acquire(0) as lock:
        assert not lock.is_lost
    assert os.listdir(path.parent) == [path.name]


def test_an_earlier_release_and_this_one_keep_each_other_out(path):
    with FileLock(path), pytest.raises(Busy):
        Lock(path).acquire(0)
    with Lock(path).acquire(0), pytest.raises(Timeout):
        FileLock(path).acquire(0)


def test_the_claim_of_a_process_that_died_here_is_taken_over_at_once(path):
    script = "import os, sys, pathlib, mlip.system.locks as l; l.Lock(pathlib.Path(sys.argv[1])).acquire(0);os._exit(9)"
    assert run([sys.executable, "-c", script, path]).returncode == 9
    with (lock := Lock(path)):
        assert lock.claim.exists() and lock.attempt()


def test_of_many_that_find_a_silent_claim_one_takes_it_over_and_its_holder_learns_so(path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", flock_of("noflock"))
    monkeypatch.setattr(locks, "SILENT_SECONDS", 0.5)
    monkeypatch.setattr(locks, "BEAT_SECONDS", 600)
    suspended = Lock(path).acquire(0)
    time.sleep(0.05)  # for its thread to begin that long wait
    monkeypatch.setattr(locks, "BEAT_SECONDS", 0.02)

    def contend(_):
        try:
            return Lock(path).acquire(0)
        except Busy:
            return None

    with ThreadPoolExecutor(8) as pool:
        (winner,) = filter(None, pool.map(contend, range(8)))
    with winner:
        with suspended, pytest.raises(Lost):
            suspended.confirm()
        assert not winner.is_lost


def test_a_full_disk_can_still_be_locked_for_pruning(path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setattr(Path, "open", lambda self, mode="r", **_: refuse() if mode == "x" else open(self, mode))  # noqa: SIM115
    with Lock(path).acquire(0) as lock, pytest.raises(Busy):
        assert not lock.is_lost
        Lock(path).acquire(0)
