"""A lock has one holder at a time, whatever the file system makes of flock."""

import errno
import fcntl
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from filelock import FileLock, SoftFileLease, Timeout

from mlip.system import locks
from mlip.system.locks import Busy, Lock
from tests.file_systems import KINDS, flock_of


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
        assert lock.is_held
    assert os.listdir(path.parent) == [path.name] and not lock.is_held


def test_a_plain_flock_and_this_lock_keep_each_other_out(path):
    with FileLock(path), pytest.raises(Busy):
        Lock(path).acquire(0)
    with Lock(path).acquire(0), pytest.raises(Timeout):
        FileLock(path).acquire(0)


@pytest.mark.parametrize("left", ["", 'process 4321 on node0\n["node0 ", 4321, "9f"]\n3a'], ids=["empty", "earlier"])
def test_an_unreadable_lease_is_taken_over_once_it_is_silent(left, path, monkeypatch):
    monkeypatch.setattr(locks, "SILENT_SECONDS", 0.1)
    path.write_text("4321\nnode0\n")
    path.with_name("a.lock-holder").write_text(left)
    with Lock(path).acquire(0) as lock:
        assert lock.is_held


def test_a_live_holder_whose_clock_is_a_year_behind_keeps_the_lock(path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", flock_of("noflock"))
    monkeypatch.setattr(os, "utime", lambda file, _, real=os.utime: real(file, (time.time() - 3e7,) * 2))
    with Lock(path).acquire(0) as lock:
        with pytest.raises(Busy):
            Lock(path).acquire(0.3)
        assert lock.is_held


def test_of_many_that_find_a_silent_lease_one_takes_it_over(path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", flock_of("noflock"))
    monkeypatch.setattr(locks, "SILENT_SECONDS", 0.9)
    path.with_name("a.lock-holder").touch()

    def contend(_):
        try:
            return Lock(path).acquire(0)
        except Busy:
            return None

    with ThreadPoolExecutor(8) as pool:
        (winner,) = filter(None, pool.map(contend, range(8)))
    with winner:
        assert winner.is_held


def test_a_full_disk_can_still_be_locked_for_pruning(path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setattr(locks, "SILENT_SECONDS", 0.1)
    path.with_name("a.lock-holder").touch()
    monkeypatch.setattr(SoftFileLease, "_write_lock_info", refuse)
    with Lock(path).acquire(0) as lock:
        assert lock.is_held and os.listdir(path.parent) == [path.name]
        with pytest.raises(Busy):
            Lock(path).acquire(0)
