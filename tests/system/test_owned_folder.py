"""A folder passes from a killed or suspended process to the next, and whoever has lost it changes nothing there."""

import contextlib
import fcntl
import os
import shutil
import signal
import subprocess
import sys

import pytest

from mlip.system import locks
from mlip.system.locks import Busy
from mlip.system.owned_folder import OwnedFolder, OwnershipLost
from tests.file_systems import KINDS, flock_of
from tests.paths import ROOT

# It writes a file, and writes it again when it is given a line.
OWNER = """
import pathlib, sys
from mlip.system import locks
from mlip.system.owned_folder import OwnedFolder
from tests.file_systems import mount
path, kind, host = sys.argv[1:]
if kind != "flock":
    mount(kind, host)
locks.BEAT_SECONDS = 0.02
with OwnedFolder(pathlib.Path(path)).acquire(0) as folder:
    folder.write(folder.path / "file", "first")
    print(flush=True)
    input()
    folder.write(folder.path / "file", "again")
"""


@contextlib.contextmanager
def owner_of(path, kind, host, monkeypatch):
    if kind != "flock":
        monkeypatch.setattr(fcntl, "flock", flock_of(kind))
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", OWNER, path, kind, host], cwd=ROOT, text=True, **pipes) as process:
        try:
            assert process.stdout.readline(), process.stderr.read()
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("kind", ["flock", "noflock"])
def test_the_folder_of_a_process_that_died_here_is_taken_at_once(kind, tmp_path, monkeypatch):
    with owner_of(tmp_path, kind, "", monkeypatch):
        assert not OwnedFolder(tmp_path).attempt()
    with OwnedFolder(tmp_path) as folder:
        assert folder.attempt() and folder.read(tmp_path / "file") == b"first"


@pytest.mark.parametrize("kind", KINDS)
def test_an_owner_on_another_node_keeps_its_folder_until_it_is_killed(kind, tmp_path, monkeypatch):
    with owner_of(tmp_path, kind, "node", monkeypatch), pytest.raises(Busy):
        OwnedFolder(tmp_path).acquire(0)
    monkeypatch.setattr(locks, "SILENT_SECONDS", 0.3)
    assert not OwnedFolder(tmp_path).attempt()
    with OwnedFolder(tmp_path).acquire(0) as folder:
        folder.write(tmp_path / "file", "second")
    assert sorted(os.listdir(tmp_path)) == [".lock", "file"]


@pytest.mark.parametrize("kind", ["noflock", "localflock"])
def test_a_suspended_owner_loses_its_folder_and_is_told(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "SILENT_SECONDS", 0.3)
    with owner_of(tmp_path, kind, "node", monkeypatch) as first:
        first.send_signal(signal.SIGSTOP)
        with OwnedFolder(tmp_path).acquire(5) as folder:
            folder.write(tmp_path / "file", "second")
            first.send_signal(signal.SIGCONT)
            assert "taken over while this job was suspended" in first.communicate("\n", timeout=60)[1]
            assert folder.read(tmp_path / "file") == b"second"


def test_a_suspended_owner_keeps_its_folder_where_flock_works(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "SILENT_SECONDS", 0.1)
    with owner_of(tmp_path, "flock", "", monkeypatch) as first, pytest.raises(Busy):
        first.send_signal(signal.SIGSTOP)
        OwnedFolder(tmp_path).acquire(0.5)


USES = {
    "read": lambda folder, file: folder.read(file),
    "write": lambda folder, file: folder.write(file, "mine"),
    "append": lambda folder, file: folder.append(file, "mine"),
    "make_folder": lambda folder, file: folder.make_folder(file.with_name("new")),
    "remove": lambda folder, file: folder.remove(file),
    "publish": lambda folder, file: folder.publish(file, file.with_name("new")),
}


def give_away(path):
    shutil.rmtree(path)
    path.mkdir()
    (path / "file").write_text("theirs")


@pytest.mark.parametrize("use", USES)
def test_a_folder_that_was_removed_and_made_anew_is_left_alone(use, tmp_path):
    with OwnedFolder(tmp_path).acquire(0) as folder:
        give_away(tmp_path)
        with pytest.raises(OwnershipLost, match="was removed or moved"):
            USES[use](folder, tmp_path / "file")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "theirs")]


def test_a_draft_is_not_published_in_a_folder_that_was_lost_meanwhile(tmp_path):
    with OwnedFolder(tmp_path).acquire(0) as folder, pytest.raises(OwnershipLost):  # noqa: SIM117
        with folder.drafting(tmp_path / "file") as draft:
            give_away(tmp_path)
            draft.write_text("mine")
    assert (tmp_path / "file").read_text() == "theirs"


def test_a_lost_folder_explains_any_other_error(tmp_path):
    with pytest.raises(OwnershipLost), OwnedFolder(tmp_path).acquire(0):
        give_away(tmp_path)
        (tmp_path / "gone").read_text()


def test_a_failed_draft_leaves_the_earlier_file_and_nothing_else(tmp_path):
    with OwnedFolder(tmp_path).acquire(0) as folder:
        folder.write(tmp_path / "file", "first")
        with pytest.raises(ZeroDivisionError), folder.drafting(tmp_path / "file") as draft:
            draft.write_text("half")
            _ = 1 / 0
    assert sorted(os.listdir(tmp_path)) == [".lock", "file"] and (tmp_path / "file").read_text() == "first"
