"""An evaluation's files replace only an earlier evaluation's, and all together."""

import errno
import os
import signal

import pytest

from mlip.cli.main import main
from tests.faults import Fault, finished, launched
from tests.ranks import wait_for
from tests.samples import train


@pytest.fixture(scope="module")
def models(small_data, tmp_path_factory):
    home = tmp_path_factory.mktemp("models")
    for seed in (0, 1):
        assert train(small_data, home / str(seed), "trainer.max_steps=1", f"seed={seed}") == 0
    return [home / "0", home / "1"]


def command(models, data, output):
    return ["evaluate", *map(str, models), "--datadir", str(data), "--output", str(output), "data.max_atoms=30"]


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".results.lock"}


@pytest.mark.parametrize("name", ["report.html", "ranking.csv", "predictions.xyz", "verdict.json", "metrics.json"])
def test_a_file_of_the_users_is_refused(name, models, small_data, tmp_path, capsys):
    (tmp_path / name).write_text("mine")
    assert main(command(models[:1], small_data, tmp_path)) == 2
    assert f"holds {name}, which mlip did not write" in capsys.readouterr().err
    assert files(tmp_path) == {name: b"mine"}


def test_of_two_evaluations_at_once_the_later_one_stands_whole(models, small_data, tmp_path):
    alone, shared = tmp_path / "alone", tmp_path / "shared"
    assert main(command(models[:1], small_data, alone)) == 0
    with launched(command(models[:1], small_data, shared), logs=tmp_path, fault=Fault("evaluation")) as paused:
        wait_for(paused.has_struck)
        assert main(command(models, small_data, shared)) == 0
        paused.signal(signal.SIGCONT)
        assert paused.status() == 0, paused.log()
    assert files(shared) == files(alone)


def fill_the_disk_at_the_report(rank):
    sync = os.fsync

    def fsync(descriptor):
        if "report" in os.readlink(f"/proc/self/fd/{descriptor}"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    os.fsync = fsync


def test_a_full_disk_is_named_and_leaves_the_earlier_evaluation_whole(models, small_data, tmp_path):
    output = tmp_path / "output"
    assert main(command(models, small_data, output)) == 0
    before = files(output)
    job = finished(command(models[1:], small_data, output), logs=tmp_path, prepare=fill_the_disk_at_the_report)
    assert job.status() == 1 and f"No space left on device: '{output}" in job.log()
    assert files(output) == before
