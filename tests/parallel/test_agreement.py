import shutil

import ase.io
import pytest

import mlip
from mlip.parallel import agreement
from tests.faults import finished
from tests.samples import arguments, mixed_frames, train

SETTINGS = ["trainer.device=cpu", "trainer.max_steps=1"]


def refusal(*commands, logs, **options):
    """The message, which all ranks give."""
    job = finished(*commands, logs=logs, **options)
    assert job.statuses() == [2, 2], job.log()
    assert "Traceback" not in job.log(0) + job.log(1)
    return job.log(0)


@pytest.fixture
def stale(small_data, tmp_path):
    """As many frames, of which one has another energy."""
    folder, frames = shutil.copytree(small_data, tmp_path / "stale"), mixed_frames()
    frames[0].calc.results["energy"] += 0.1
    ase.io.write(folder / "train.xyz", frames)
    return folder


@pytest.mark.slow
def test_a_stale_copy_of_the_data_is_refused_before_anything_is_written(small_data, stale, tmp_path):
    commands = [["train", *arguments(data, tmp_path / "run", *SETTINGS)] for data in (small_data, stale)]
    message = refusal(*commands, logs=tmp_path)
    assert "data (train): rank 0 has 14 frames with fingerprint" in message and "(valid)" not in message
    assert not (tmp_path / "run").exists()


def other_code_on_rank_1(rank):
    if rank == 1:
        agreement.__version__, agreement.CODE_DIGEST = "0.1.9", "another"


@pytest.mark.slow
def test_other_settings_selections_and_code_are_refused(small_data, tmp_path):
    words = ["train", *arguments(small_data, tmp_path / "run", *SETTINGS)]
    other = [*words, "parallel=fsdp2", "optimizer.lr=0.1", "data.train_size=9"]
    message = refusal(words, other, logs=tmp_path, prepare=other_code_on_rank_1)
    assert "optimizer.lr: rank 0 has 0.008, rank 1 has 0.1" in message
    assert "parallel.name: rank 0 has auto, rank 1 has fsdp2" in message and "rank 1 has 9 frames" in message
    assert f"mlip version: rank 0 has {mlip.__version__}, rank 1 has 0.1.9" in message and "source checksum" in message


@pytest.mark.slow
def test_data_that_one_rank_lacks_ends_all(small_data, tmp_path):
    commands = [["train", *arguments(data, tmp_path / "run", *SETTINGS)] for data in (small_data, tmp_path / "nowhere")]
    assert "first cause: rank 1: " in refusal(*commands, logs=tmp_path)


@pytest.mark.slow
def test_the_same_data_in_another_folder_is_no_difference(small_data, tmp_path):
    copy = shutil.copytree(small_data, tmp_path / "copy")
    commands = [
        ["train", *arguments(data, tmp_path / "run", *SETTINGS, f"data.cache_dir={tmp_path / data.name}-cache")]
        for data in (small_data, copy)
    ]
    assert finished(*commands, logs=tmp_path).statuses() == [0, 0]


@pytest.mark.slow
def test_an_evaluation_compares_its_frames_and_models(small_data, stale, tmp_path):
    commands = []
    for seed, data in enumerate((small_data, stale)):
        assert train(small_data, tmp_path / f"run-{seed}", *SETTINGS, f"seed={seed}") == 0
        commands.append(["evaluate", tmp_path / f"run-{seed}", "--datadir", data, "--output", tmp_path / "out"])
    message = refusal(*commands, logs=tmp_path)
    assert "data (train)" in message and "model 1 (checksum)" in message
