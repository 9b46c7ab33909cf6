"""A run works where flock is missing or ends at the node. tests/system/test_owned_folder.py tests the takeover."""

import fcntl
import functools
import signal

import pytest

from mlip.system import locks
from tests.faults import Fault, finished, launched
from tests.file_systems import flock_of, mount
from tests.ranks import wait_for
from tests.samples import arguments, train
from tests.workflows.fit_only import on_rank
from tests.workflows.runs import contents

pytestmark = pytest.mark.usefixtures("fit_only")

BUDGET = ["trainer.max_steps=4", "trainer.checkpoint_every=2"]


def on_a_node(kind, rank):
    mount(kind, "node", rank)
    on_rank(rank)


@pytest.mark.slow
def test_a_suspended_job_whose_folder_was_taken_over_writes_nothing_more(small_data, tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", flock_of("noflock"))
    monkeypatch.setattr(locks, "SILENT_SECONDS", 0.3)
    words = ["train", *arguments(small_data, tmp_path / "run", *BUDGET)]
    with launched(words, logs=tmp_path, fault=Fault("step"), prepare=functools.partial(on_a_node, "noflock")) as job:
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
    job = finished(words, words, logs=tmp_path, prepare=functools.partial(on_a_node, "localflock"))
    assert job.statuses() == [0, 0], job.log()


def test_a_run_folder_in_a_home_that_refuses_flock(small_data, tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", flock_of("dvs"))
    assert train(small_data, tmp_path, *BUDGET) == 0
    assert (tmp_path / "metrics.json").exists()
