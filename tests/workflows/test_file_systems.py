"""A run folder where flock is missing or ends at the node."""

import fcntl
import functools
import signal

import pytest

from mlip.system import locks
from tests.faults import Fault, finished, launched
from tests.file_systems import flock_of, mount
from tests.ranks import wait_for
from tests.samples import arguments, train
from tests.workflows.runs import contents

BUDGET = ["trainer.max_steps=4", "trainer.checkpoint_every=2"]


def on_another_node(kind, data, home, fault):
    words = ["train", *arguments(data, home / "run", *BUDGET)]
    return launched(words, logs=home, fault=fault, prepare=functools.partial(mount, kind, "node"))


@pytest.mark.parametrize("kind", ["noflock", pytest.param("localflock", marks=pytest.mark.slow)])
def test_a_job_killed_on_one_node_resumes_on_another(kind, small_data, tmp_path, monkeypatch, capsys):
    with on_another_node(kind, small_data, tmp_path, Fault("step", signal.SIGKILL)) as job:
        assert job.status() == -signal.SIGKILL
    for marker in (".lock", ".results.lock"):  # as filelock leaves them on noflock
        (tmp_path / "run" / marker).write_text("4321\nnode0\n")
    monkeypatch.setattr(fcntl, "flock", flock_of(kind))
    monkeypatch.setattr(locks, "SILENT_SECONDS", 0.3)
    assert train(small_data, tmp_path / "run", *BUDGET) == 0
    assert "Resuming from" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["noflock", "localflock"])
def test_a_job_that_lives_on_another_node_keeps_its_folder(kind, small_data, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(fcntl, "flock", flock_of(kind))
    with on_another_node(kind, small_data, tmp_path, Fault("step", None)) as job:
        wait_for(job.has_struck)
        assert train(small_data, tmp_path / "run", *BUDGET) == 2
    assert "another job is training" in capsys.readouterr().err


@pytest.mark.slow
def test_a_suspended_job_whose_folder_was_taken_over_writes_nothing_more(small_data, tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", flock_of("noflock"))
    monkeypatch.setattr(locks, "SILENT_SECONDS", 0.3)
    with on_another_node("noflock", small_data, tmp_path, Fault("step")) as job:
        wait_for(job.has_struck)
        assert train(small_data, tmp_path / "run", *BUDGET) == 0
        before = contents(tmp_path / "run")
        job.signal(signal.SIGCONT)
        assert job.status() == 1 and "taken over while this job was suspended" in job.log()
    after, log = contents(tmp_path / "run"), tmp_path / "run/train.log"
    assert after | {log: None} == before | {log: None}


@pytest.mark.slow
def test_two_nodes_train_with_their_cache_and_run_on_localflock(small_data, tmp_path):
    words = ["train", *arguments(small_data, tmp_path / "run", *BUDGET, f"data.cache_dir={tmp_path / 'cache'}")]
    job = finished(words, words, logs=tmp_path, prepare=functools.partial(mount, "localflock", "node"))
    assert job.statuses() == [0, 0], job.log()


def test_a_run_folder_in_a_home_that_refuses_flock(small_data, tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", flock_of("dvs"))
    assert train(small_data, tmp_path, *BUDGET) == 0
    assert (tmp_path / "metrics.json").exists()
